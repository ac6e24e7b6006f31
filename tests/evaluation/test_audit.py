"""What an audit runs, refuses, keeps and shows."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import keyfold as kf
from keyfold.evaluation import phases
from keyfold.training import loop

QUICK = {"effort": "quick", "limit": 24}
WHITE = QUICK | {"attackers": ["white_box"]}


@pytest.fixture(scope="module")
def keyed_report(trained, small_data):
    return kf.audit(trained("kda"), small_data, kf.Linf(0.15), attackers="white_box,transfer", effort="quick", limit=48)


def test_kda_falls_to_an_attacker_without_its_key(keyed_report):
    assert keyed_report.robust_accuracy["transfer"] < keyed_report.clean_accuracy / 3
    tried = {run.gradient_path for run in keyed_report.attacks if run.attacker == "transfer"}
    assert tried == {"same recipe", "plain", "all surrogates", "random keys", "open band"}


def test_a_keyed_model_pictures_only_examples_made_without_the_key(keyed_report, trained, small_data):
    assert {picture.attacker for picture in keyed_report.pictures} == {"transfer"}
    wrapped = nn.Sequential(trained("kda"))
    assert kf.audit(wrapped, small_data.test, kf.Linf(0.1), **WHITE).pictures == []
    assert kf.audit(trained("plain"), small_data.test, **WHITE).pictures


def test_the_saved_report_has_the_same_figures_and_nothing_of_the_key(keyed_report, trained, tmp_path):
    keyed_report.save(tmp_path)
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (saved["clean_accuracy"], saved["robust_accuracy"]) == (
        keyed_report.clean_accuracy,
        keyed_report.robust_accuracy,
    )
    assert saved["robust_accuracy"]["without_key"] is None and len(saved["per_image"]["robust"]["transfer"]) == 48
    assert {"seed", "settings", "method"} <= set(saved["attacks"][0]) and saved["versions"][
        "torch"
    ] == torch.__version__
    text = (tmp_path / "report.json").read_text() + (tmp_path / "report.html").read_text()
    assert bytes(range(32)).hex() not in text and trained("kda").key_check not in text


def test_surrogates_are_trained_once(keyed_report, trained, small_data, monkeypatch):
    monkeypatch.setattr(loop, "_Loop", None)
    again = kf.audit(
        trained("kda"), small_data, kf.Linf(0.15), attackers="white_box,transfer", effort="quick", limit=48
    )
    assert again.per_image == keyed_report.per_image


def test_transfer_is_not_run_without_enough_training_data(trained, small_data):
    scarce = replace(small_data, train=small_data.train[:100])
    for data, cause in ((tuple(small_data.test), "no training images"), (scarce, "would have only")):
        report = kf.audit(trained("plain"), data, attackers=["without_key"], **QUICK)
        assert report.robust_accuracy["transfer"] is None and report.robust_accuracy["without_key"] is None
        assert cause in report.not_run["transfer"] and report.cell("transfer") == "not run"


def test_a_surrogate_that_does_not_know_the_task_gives_no_figure(trained, small_data):
    untrained = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))
    report = kf.audit(trained("plain"), small_data, attackers=["transfer"], surrogates=untrained, **QUICK)
    assert report.robust_accuracy["transfer"] is None and "best surrogate" in report.not_run["transfer"]


def test_examples_made_on_a_keyed_surrogate_are_not_pictured(trained, small_data):
    report = kf.audit(trained("plain"), small_data, attackers=["transfer"], surrogates=[trained("kda")], **QUICK)
    assert report.robust_accuracy["transfer"] < report.clean_accuracy and report.pictures == []


def test_a_guessable_seed_gives_the_transfer_attacker_the_weights(small_data, trained):
    model = kf.train(
        replace(small_data, train=small_data.train[:512]), "plain", arch="tiny", epochs=2, seed=0, device="cpu"
    )
    options = {"threat": kf.Linf(0.05), "surrogates": [trained("robust")], **QUICK}
    report = kf.audit(model, small_data, attackers=["transfer"], **options)
    model.seeded = False
    secret = kf.audit(model, small_data, attackers=["white_box", "transfer"], **options).robust_accuracy
    assert report.robust_accuracy["transfer"] == secret["white_box"] < secret["transfer"]
    assert "seeded" in {finding.kind for finding in report.findings}


def test_a_control_is_the_same_recipe_without_a_key(trained, small_data):
    report = kf.audit(trained("kda"), small_data, control=True, **WHITE)
    (control,) = report.compared_with
    assert report.keyed and not control.keyed and control.clean_accuracy > 0.6
    with pytest.raises(kf.KeyfoldError, match="no keyed bundle"):
        kf.audit(trained("plain"), small_data, control=True, **WHITE)


def test_a_foreign_model_gets_built_in_surrogates(trained, small_data):
    data = replace(small_data, train=small_data.train[:256], val=small_data.val[:0])
    model = trained("plain").members[0].network
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kf.training.recipe, "MOST_EPOCHS", 4)
        report = kf.audit(lambda x: model(x), data, kf.Linf(0.3), attackers=["transfer"], **QUICK)
    assert report.robust_accuracy["transfer"] < report.clean_accuracy - 0.2


def test_training_images_are_never_scored(trained, small_data):
    images, labels = (torch.cat(pair) for pair in zip(small_data.train[:30], small_data.test[:10], strict=True))
    report = kf.audit(trained("plain"), (images, labels), **WHITE)
    assert report.images == 10 and any(finding.text.startswith("Left 30 images") for finding in report.findings)
    with pytest.raises(kf.KeyfoldError, match="trained on"):
        kf.audit(trained("plain"), small_data.train[:30], **WHITE)


def test_the_model_and_the_generators_are_left_as_they_were(small_data):
    model = nn.Sequential(nn.Conv2d(1, 2, 7, 7), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(32, 10))
    before, generator = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    report = kf.audit(model, small_data.test.images, kf.Linf(0.1), unlabelled=True, **QUICK)
    assert report.clean_accuracy == 1 and "unlabelled" in {finding.kind for finding in report.findings}
    assert all(part.training for part in model.modules()) and all(weight.grad is None for weight in model.parameters())
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert torch.equal(generator, torch.get_rng_state())


def test_an_interrupted_audit_goes_on_but_only_from_its_own_state(trained, small_data, tmp_path, monkeypatch):
    monkeypatch.setitem(phases._LARGEST_SHARD, "cpu", 8)
    model, calls, audit_shard = trained("plain"), [], phases.audit_shard

    def counted(config, shard, device):
        calls.append(shard.first)
        if calls == [0, 8, 16]:
            raise KeyboardInterrupt
        return audit_shard(config, shard, device)

    def shards_run(model=model, data=small_data.test, threat="linf:0.05", **changes):
        calls[:] = [None]
        report = kf.audit(model, data, threat, checkpoints=tmp_path, **(WHITE | changes))
        return calls[1:], report.per_image

    unbroken = kf.audit(model, small_data.test, "linf:0.05", **WHITE)
    monkeypatch.setattr(phases, "audit_shard", counted)
    with pytest.raises(KeyboardInterrupt):
        kf.audit(model, small_data.test, "linf:0.05", checkpoints=tmp_path, **WHITE)
    assert shards_run() == ([16], unbroken.per_image)
    others = [{"model": trained("robust")}, {"data": small_data.test[1:]}, {"threat": "linf:0.06"}, {"seed": 1}]
    others += [{"model": lambda x, scale=scale: model(x * scale)} for scale in (0.99, 0.98)]
    for change in others:
        assert shards_run(**change)[0] == [0, 8, 16]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: {"data": (x, y + 5)}, "range|classes"),
        (lambda x, y: {"data": (x[..., :20], y)}, "28×20"),
        (lambda x, y: {"data": (x / 255 - 0.5, y)}, "normalisation"),
        (lambda x, y: {"data": (x, (y + 1) % 10)}, "--mean"),
        (lambda x, y: {"data": x}, "unlabelled"),
        (lambda x, y: {"threat": None}, "no threat"),
        (lambda x, y: {"threat": "l2"}, "needs a budget"),
        (lambda x, y: {"attackers": ["whitebox"]}, "no attacker 'whitebox'"),
        (lambda x, y: {"effort": "hard"}, "no effort"),
        (lambda x, y: {"limit": 0}, "limit"),
    ],
)
def test_bad_input_is_named(trained, small_data, change, cause):
    x, y = small_data.test[:40]
    with pytest.raises(kf.KeyfoldError, match=cause):
        kf.audit(nn.Sequential(trained("plain")), **({"data": (x, y), "threat": "linf:0.1"} | change(x, y)))


def test_a_report_replaces_only_a_report(keyed_report, tmp_path):
    keyed_report.save(tmp_path / "audit")
    keyed_report.save(tmp_path / "audit")
    for name in ("notes.txt", "report.html"):
        (folder := tmp_path / name.replace(".", "-")).mkdir()
        (folder / name).write_text("mine")
        with pytest.raises(kf.KeyfoldError, match="other work"):
            keyed_report.save(folder)
        assert [file.read_text() for file in folder.iterdir()] == ["mine"]


class _WithStage(kf.Victim):
    def __init__(self, model, stage):
        super().__init__()
        self.model, self.stage = model, stage

    def forward(self, images):
        return self.model(images)

    def adaptive_stages(self, threat, steps):
        return [self.stage]


@pytest.mark.parametrize("choice", [{"within": 0.1}, {"targets": 2}, {"images": "checked"}])
def test_a_defences_stage_runs_on_surrogates_without_the_models_margins(trained, small_data, choice):
    model = _WithStage(trained("plain").members[0], kf.Stage(kf.attacks.IFGSM(2), **choice))
    report = kf.audit(model, small_data, "linf:0.01", attackers="transfer", surrogates=model, **QUICK)
    (run,) = (run for run in report.attacks if run.method == "IFGSM")
    assert run.tried >= round(report.robust_accuracy["transfer"] * report.images) > 12


def test_an_extra_attack_on_scores_is_refused_where_there_are_none(trained, small_data):
    network = trained("plain").members[0]
    with pytest.raises(kf.KeyfoldError, match="Square needs scores, and the model shows none"):
        kf.audit(lambda x: network(x).argmax(1), small_data, "linf:0.1", extra_attacks=[kf.attacks.Square(9)], **WHITE)
