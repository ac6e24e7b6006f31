"""Builds the API reference from the docstrings into build/api. Any warning is an error."""

import warnings
from pathlib import Path

import pdoc

import keyfold

# The package imports its names on first use, and pdoc reads only those that are there already.
vars(keyfold).update({name: getattr(keyfold, name) for name in keyfold.__all__})
pdoc.render.configure(docformat="google", show_source=False)
with warnings.catch_warnings(action="error", category=UserWarning):
    pdoc.pdoc("keyfold", "keyfold.data", output_directory=Path("build/api"))
print("Wrote build/api/index.html")
