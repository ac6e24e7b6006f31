"""Diversity Adversarial Training."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from defence.reference import KEY
from torch import nn

import keyfold as kf
from keyfold.data import Split
from keyfold.support.checkpoints import Checkpoints
from keyfold.training import Diverse, Examples, Recipe, diverse
from keyfold.training.loop import TrainingRun

CPU = torch.device("cpu")


class Picks(nn.Module):
    """Each class's logit is one pixel, so the sign of every gradient is known."""

    def __init__(self, first):
        super().__init__()
        self.first = first

    def forward(self, images):
        return images.flatten(1)[:, self.first : self.first + 3]


def examples_of(local, *attacks, folder=None):
    grey = Split(torch.full((60, 1, 3, 3), 0.5), torch.arange(60) % 3)
    run = TrainingRun(Recipe(threats="linf:0.1"), grey, grey, Checkpoints(folder))
    images, labels = diverse.diverse_examples(local, Diverse(attacks=attacks), run, 0, CPU)
    return (images - 0.5).flatten(1), labels


def test_each_attack_has_its_count_and_threat_and_local_models_share_them():
    attacks = Examples(method="fgsm", count=10), Examples(method="ifgsm", count=4, threat="linf:0.02")
    changes, labels = examples_of([Picks(0), Picks(3)], *attacks)
    firsts = torch.tensor([0] * 5 + [3] * 5 + [0] * 2 + [3] * 2)
    torch.testing.assert_close(changes[range(14), firsts + labels], torch.tensor([-0.1] * 10 + [-0.02] * 4))
    assert (changes[firsts == 0, 3:] == 0).all() and (changes[firsts == 3, :3] == 0).all()


def test_targeted_examples_aim_at_each_wrong_class_and_keep_the_true_label():
    changes, labels = examples_of([Picks(0)], Examples(method="fgsm", count=60, targeted=True))
    assert ((changes > 0).sum(1) == 1).all()
    assert set(((changes.argmax(1) - labels) % 3).tolist()) == {1, 2}


def test_fewer_examples_than_local_models_and_more_than_images():
    assert len(examples_of([Picks(0), Picks(3)], Examples(method="fgsm", count=1))[1]) == 1
    assert len(examples_of([Picks(0)], Examples(method="fgsm", count=1000))[1]) == 60


def test_kept_examples_are_not_made_again(tmp_path):
    first, again = (examples_of([Picks(at)], Examples(method="fgsm"), folder=tmp_path)[0] for at in (0, 3))
    assert torch.equal(first, again)


@pytest.mark.parametrize("attack", [Examples(method="deepfool", targeted=True), Examples(method="fgsm", threat="l0:3")])
def test_an_attack_that_cannot_work_is_refused_before_training(small_data, attack):
    with pytest.raises(kf.KeyfoldError, match="these can"):
        kf.train(small_data, "dat", examples=Diverse(attacks=(attack,)), epochs=10**6)


def test_the_single_attack_baseline_resists_transfer_better_than_no_defence(small_data, trained):
    train = partial(kf.train, small_data, arch="tiny", epochs=3, threat="linf:0.2", device="cpu")
    baseline = train("dat", examples=Diverse(attacks=(Examples(method="fgsm"),), further=1, mix=1), seed=1)
    holdout = train("plain", seed=2)
    images, labels = small_data.test
    examples = kf.attack(holdout, images, labels, kf.Linf(0.2), "fgsm", stop_early=False, seed=0).images
    plain, defended = ((one.predict(examples).labels == labels).float().mean() for one in (trained("plain"), baseline))
    assert defended > plain + 0.1


def test_the_papers_four_attacks_on_several_local_models_combine_with_kda(small_data, tmp_path):
    data = replace(small_data, train=small_data.train[:256])
    settings = Diverse(attacks=[one.but(count=4) for one in Diverse().attacks], local=(None, "carlini-mnist"))
    model = kf.train(data, "dat", examples=settings, channels=2, arch="tiny", epochs=1, key=KEY, seed=0, device="cpu")
    kf.save(model, tmp_path / "model")
    loaded = kf.load(tmp_path / "model", KEY)
    assert loaded.recipe.examples == settings and loaded.layout.keyed
    assert (loaded.predict(data.test.images).labels == data.test.labels).float().mean() > 0.4
