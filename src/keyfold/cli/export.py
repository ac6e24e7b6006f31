"""`keyfold export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import keyfold as kf
from keyfold.cli import options


def export(
    model: options.BundleArgument,
    out: Annotated[Path, Option(help="The file: .pt2 for plain PyTorch, or .onnx.")] = Path("model.onnx"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
    key: options.KeyFile = None,
    arch: options.ArchAgain = None,
) -> None:
    """Write the model as an ONNX file or a PyTorch program, checked against it. The file contains the secret."""
    from keyfold.data.inputs import check_outside
    from keyfold.models.bundle import key_path
    from keyfold.serving.export import export_onnx, export_program

    check_outside([out], [model, key or key_path(model)])
    classifier = kf.load(model, key, arch=arch, device="cpu")
    (export_program if out.suffix.lower() == ".pt2" else export_onnx)(classifier, out, overwrite=overwrite)
    held = "the weights and the masks made from the key" if classifier.layout.keyed else "the weights"
    print(f"Wrote {out}, which only you can read (mode 0600).")
    print(f"It contains the secret: {held}. Whoever gets it can attack as white_box.")
