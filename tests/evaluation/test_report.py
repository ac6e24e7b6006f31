"""What a report says of the model and the data, and what `thorough` promises."""

import hashlib
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from evaluation.test_figures import kinds, linear
from PIL import Image
from torch import nn

import keyfold as kf
from keyfold.core.shortcuts import Shortcuts
from keyfold.evaluation.corruptions import CORRUPTIONS, corrupted

WHITE = {"attackers": "white_box", "effort": "quick"}


def test_corruptions_match_a_closed_form_and_a_collapse_is_a_finding():
    def by_brightness(images):
        return (images.mean((1, 2, 3)) - 0.5)[:, None] * torch.tensor([-1.0, 1.0])

    labels = torch.arange(40) % 2
    images = torch.tensor([0.4, 0.6])[labels].view(-1, 1, 1, 1).expand(-1, 3, 32, 32)
    report = kf.audit(by_brightness, (images, labels), kf.Linf(0.01), **WHITE)
    assert report.corruptions == dict.fromkeys(CORRUPTIONS, 1.0) | {"brightness": 0.5, "light": 0.5}
    assert "brittle" in kinds(report)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_every_corruption_changes_an_image_a_little_and_keeps_its_channels_apart(channels):
    coarse = torch.rand(2, channels, 5, 5, generator=torch.Generator().manual_seed(0))
    images = (255 * torch.nn.functional.interpolate(coarse, 28, mode="bilinear")).byte()
    for change in (change for one in CORRUPTIONS.values() for change in one.variants):
        (changed,) = corrupted(images, change)
        alike = torch.corrcoef(torch.cat([images, changed]).float().view(4 * channels, -1))[
            : 2 * channels, 2 * channels :
        ]
        assert not torch.equal(changed, images) and alike.argmax(1).tolist() == list(range(2 * channels))


def test_models_of_two_sizes_are_compared_on_the_same_files(keyfold, sample):
    for number, (image, label) in enumerate(
        zip(*sample.train[torch.isin(sample.train.labels, torch.tensor([1, 7]))][:100], strict=True)
    ):
        Path(f"photos/kind {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(f"photos/kind {label}/{number}.png")
    for size in (12, 20):
        kf.save(kf.train("photos", "plain", size=size, epochs=8, threat="linf:0.3", device="cpu"), f"at{size}")
    arguments = "audit at12 at20 photos --attackers white_box --effort quick"
    assert keyfold(*arguments.split()).status == 0
    small = json.loads(Path("audit/report.json").read_text())
    (large,) = small["compared_with"]
    assert [one["provenance"]["input_shape"] for one in (small, large)] == [[1, 12, 12], [1, 20, 20]]
    files = small["per_image"]["file"]
    assert (
        files == large["per_image"]["file"] and len(files) == 20 and all(Path("photos", one).is_file() for one in files)
    )
    assert (small["provenance"]["command"], small["provenance"]["data"]) == (f"keyfold {arguments}", "photos")
    page = Path("audit/report.html").read_text()
    assert (
        any(file in page for file in files)
        and "key"
        not in page.partition("<body>")[2].replace("keyfold", "").replace("without_key", "").partition("<figure")[0]
    )


def test_the_digest_is_that_of_the_weights_as_a_safetensors_file():
    model, images, labels, *_ = linear(2, count=10)
    about = kf.audit(model, (images, labels), kf.Linf(0.01), **WHITE).provenance
    assert about.weights_sha256 == hashlib.sha256(safetensors.torch.save(model.state_dict())).hexdigest()


def test_the_chart_passes_through_the_headline_on_more_images_than_it_attacks():
    model, images, labels, *_ = linear(2, count=300)
    report = kf.audit(model, (images, labels), kf.Linf(0.02), **WHITE)
    line = dict(report.accuracy_by_budget["linf:0.02"])
    assert (line[0], line[0.02]) == (report.clean_accuracy, report.robust_accuracy["white_box"])
    assert list(line.values()) == sorted(line.values(), reverse=True) and len(report.checks_passed) == 4


@pytest.mark.parametrize("threat", [kf.Linf(0.015), kf.L2(0.07)], ids=str)
def test_thorough_gives_every_survivor_all_of_autoattack_in_float32(threat, monkeypatch):
    network, images, labels, *_ = linear(2, count=12)
    monkeypatch.setattr("keyfold.core.passes.has_fast_bfloat16", lambda _: True)
    reduced, make = [], Shortcuts.__init__
    monkeypatch.setattr(Shortcuts, "__init__", lambda *given, **named: reduced.append(named) or make(*given, **named))
    report = kf.audit(nn.Sequential(network), (images, labels), threat, attackers="white_box", effort="thorough")
    survivors = sum(report.per_image.robust["white_box"])
    assert survivors > 4 and reduced and not any(named.get("reduced") for named in reduced)
    assert all(run.tried >= survivors and not run.settings.get("give_up") for run in report.attacks)
    ran = [{"method": run.method} | run.settings for run in report.attacks]
    for part in (
        {"method": "APGD", "steps": 100, "loss": "ce"},
        {"method": "APGD", "steps": 100, "loss": "dlr", "candidates": 9},
        {"method": "FAB", "steps": 100, "candidates": 9},
        {"method": "Square", "queries": 10_000},
    ):
        assert any(part.items() <= run.items() for run in ran)
