"""The manual's Python examples run, and its links and commands exist."""

import importlib
import inspect
import re
import shlex
from pathlib import Path

import pytest
import typer

from keyfold.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def examples(page):
    return re.findall(r"(?<!<!-- not run -->\n)```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page)), str(page), "exec"), {"__name__": "__main__"})


@each_page
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@each_page
def test_the_commands_have_the_options_shown(page):
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"^\$ keyfold (.*)", page.read_text().replace("\\\n", " "), re.MULTILINE):
        name, *words = shlex.split(line, comments=True)
        known = {
            option for parameter in commands[name].params for option in (*parameter.opts, *parameter.secondary_opts)
        }
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known | {"--help"}, line


@pytest.mark.parametrize(
    "package", ["keyfold", "keyfold.attacks", "keyfold.data", "keyfold.defence", "keyfold.training"]
)
def test_every_public_name_has_a_docstring(package):
    module = importlib.import_module(package)
    public = [value for name in module.__all__ if callable(value := getattr(module, name))]
    assert public and not [value for value in public if not value.__doc__]
    methods = [(kind, name) for kind in filter(inspect.isclass, public) for name in vars(kind) if name[0] != "_"]
    routines = {f"{kind.__name__}.{name}": getattr(kind, name) for kind, name in methods if name != "model_post_init"}
    assert not [name for name, value in routines.items() if inspect.isroutine(value) and not inspect.getdoc(value)]
