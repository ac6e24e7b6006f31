import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from rigs.models import EVERY_TRANSFORM, KEY, linear, noise, untrained
from torch import nn

import keyfold as kf
from keyfold.cli.app import main
from keyfold.defence import Layout, Selection, filters
from keyfold.models.opening import open_model
from keyfold.serving import onnx_graph
from keyfold.serving.export import export_onnx, export_program
from keyfold.support.errors import ModelError, OutputError

SHAPE = (3, 9, 12)
IMAGES = noise(67, SHAPE) / 255
LAYOUTS = {
    "every lens, learned": Layout(filter=filters.LocalMean(), channels=EVERY_TRANSFORM, aggregation="learned"),
    "median, selection, logits": Layout.kda(
        3, filter=filters.Median(), selection=Selection(count=2), aggregation="logits"
    ),
    "autoencoder, vote, reject": Layout.kda(3, filter=filters.Autoencoder(), aggregation="vote", reject=0.1),
}


def assert_agrees(model, path):
    session = onnxruntime.InferenceSession(path)
    for size in (1, 4, 67):
        logits, labels = session.run(None, {"images": IMAGES[:size].numpy()})
        with torch.no_grad():
            expected = model.respond(IMAGES[:size])
        np.testing.assert_allclose(logits, expected.scores, rtol=1e-4, atol=1e-3)
        assert labels.tolist() == expected.labels.tolist()
    return labels


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_every_block_agrees_with_pytorch_at_any_batch_size(layout, tmp_path):
    model, chance = untrained(layout, linear, SHAPE), torch.Generator().manual_seed(0)
    with torch.no_grad():
        # What starts at zero would hide a fault, and so would logits too small to underflow a probability.
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn(weight.shape, generator=chance))
        for member in model.members:
            next(member.network.parameters()).mul_(1 if layout.aggregation == "learned" else 100)
        if layout.reject:
            model.threshold.copy_(model.support(IMAGES).sort().values[30:32].mean())
    export_onnx(model, tmp_path / "model.onnx")
    labels = assert_agrees(model, tmp_path / "model.onnx")
    assert len(set(labels)) > 1 and (labels == kf.REJECTED).sum() == (31 if layout.reject else 0)


def test_a_tone_curve_and_tiles_agree_with_pytorch(tmp_path):
    model = untrained(Layout(tone=True), "tiled-16", SHAPE)
    model.members[0].tone.steepness.data.normal_(generator=torch.Generator().manual_seed(0))
    export_onnx(model, tmp_path / "model.onnx")
    assert_agrees(model, tmp_path / "model.onnx")


def test_the_command_writes_a_private_file_and_says_why(tmp_path, capsys):
    model, file = untrained(Layout.kda(1), "tiny", SHAPE), tmp_path / "model.onnx"
    kf.save(model, tmp_path / "model")
    KEY.save(tmp_path / "model.key")
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(tmp_path / "model"), "--out", str(file)])
    assert "contains the secret" in capsys.readouterr().out
    assert file.stat().st_mode & 0o777 == 0o600
    assert not any(part in file.read_bytes() for part in (bytes(range(32)), b".py"))
    assert_agrees(model, file)
    opened = open_model(str(file))
    assert (opened.classes, opened.preprocessing) == (model.classes, model.preprocessing)
    for taken, overwrite in ((file, False), (tmp_path / "model.key", True)):
        with pytest.raises(OutputError, match="exists already"):
            export_onnx(model, taken, overwrite=overwrite)


class Branching(nn.Flatten):
    def forward(self, images):
        return images.flatten(1)[:, :4] * (1 if images.mean() > 0.5 else 2)


@pytest.mark.parametrize(
    ("layout", "arch", "reason"),
    [
        (Layout.kda(2, noise=0.1), linear, "fresh noise"),
        (Layout.kda(2, selection=Selection(count=1, fresh=True)), linear, "fresh selection"),
        (Layout(filter=torch.sqrt), linear, "custom filter"),
        (Layout(), Branching(), "Branching"),
    ],
)
@pytest.mark.parametrize("export", [export_onnx, export_program])
def test_what_a_graph_cannot_follow_is_refused(export, layout, arch, reason, tmp_path, capfd):
    with pytest.raises(ModelError, match=reason):
        export(untrained(layout, arch), tmp_path / "model")
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


def test_a_graph_that_disagrees_is_not_written(tmp_path, monkeypatch):
    convert = onnx_graph.convert
    monkeypatch.setattr(onnx_graph, "convert", lambda _, *rest: convert(untrained(Layout(), linear, seed=1), *rest))
    with pytest.raises(ModelError, match="answers differ"):
        export_onnx(untrained(Layout(), linear), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


PLAIN_PYTORCH = """
import sys, torch
sys.modules["keyfold"] = None
program, images = torch.export.load("model.pt2").module(), torch.load("images.pt")
torch.save(torch.cat([program(images[:1]), program(images[1:])]), "logits.pt")
"""


def test_a_program_runs_without_keyfold_and_keeps_the_tone_curve(keyfold, tmp_path):
    model = untrained(Layout.kda(2, tone=True), "tiled-16", SHAPE)
    model.members[0].tone.steepness.data.normal_(generator=torch.Generator().manual_seed(0))
    kf.save(model, "model")
    KEY.save("model.key")
    assert keyfold("export", "model", "--out", "model.pt2").status == 0
    file = tmp_path / "model.pt2"
    assert file.stat().st_mode & 0o777 == 0o600
    assert not any(part in file.read_bytes() for part in (bytes(range(32)), b"ensemble.py"))
    torch.save(IMAGES, "images.pt")
    subprocess.run([sys.executable, "-c", PLAIN_PYTORCH], check=True)
    torch.testing.assert_close(torch.load("logits.pt"), model.predict(IMAGES).scores, atol=1e-4, rtol=0)


def test_a_program_cannot_reject(tmp_path):
    with pytest.raises(ModelError, match="rejections"):
        export_program(untrained(Layout(reject=0.1)), tmp_path / "model.pt2")
