"""`attack` probes a model once, and again when it changes."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from rigs.victims import pictures, seeded
from torch import nn

import keyfold as kf
from keyfold.core import oracle


class Switched(nn.Module):
    """Its switches are in an object that is no attribute of a module."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(60, 5))
        self.config = SimpleNamespace(before=lambda images: images, after=lambda logits: logits, dropout=0.0)
        self.config.rounding = None

    def forward(self, images):
        images = torch.div(images * 16, 1, rounding_mode=self.config.rounding) / 16
        return self.config.after(self.body(F.dropout(self.config.before(images), self.config.dropout)))


@pytest.fixture
def probes(monkeypatch):
    calls, probe = [], oracle.probe_model
    monkeypatch.setattr(oracle, "probe_model", lambda *given, **named: calls.append(1) or probe(*given, **named))
    return calls


def attacked(model):
    images = pictures(40)
    return kf.attack(model, images, torch.arange(40) % 5, "linf:0.05", kf.attacks.PGD(5), stop_early=False, seed=0)


def test_a_second_call_is_not_probed_and_gives_the_same_examples(probes):
    model = seeded(Switched)
    assert torch.equal(attacked(model).images, attacked(model).images) and len(probes) == 1


CHANGES = {
    "rounding": {"before": lambda images: (images * 16).round() / 16},
    "a cut gradient": {"before": torch.Tensor.detach},
    "a softmax": {"after": lambda logits: (1000 * logits).softmax(1)},
    "a floor division": {"rounding": "floor"},
    "dropout": {"dropout": 0.3},
    "the batch's mean": {"before": lambda images: images - images.mean()},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_attacked_as_a_new_one_is(change, probes):
    old, new = seeded(Switched), seeded(Switched)
    attacked(old)
    for model in (old, new):
        vars(model.config).update(CHANGES[change])
    assert torch.equal(attacked(old).images, attacked(new).images) and len(probes) == 3


def test_new_weights_are_used_without_a_probe(probes):
    old, new = seeded(Switched), seeded(Switched)
    before = attacked(old)
    for tensor in (one for model in (old, new) for one in (model.body[0].weight, model.body[1].running_mean)):
        tensor.data.neg_().add_(0.1)
    after = attacked(old)
    assert len(probes) == 1 and torch.equal(after.images, attacked(new).images)
    assert not torch.equal(after.images, before.images)
    old.body[0].weight.data.fill_(torch.nan)
    with pytest.raises(kf.KeyfoldError, match="NaN"):
        attacked(old)


def test_a_fold_that_only_a_fresh_batch_norm_allowed_is_dropped():
    class Bypassed(Switched):
        def forward(self, images):
            features = self.body[0](images)
            return self.body[2:](self.body[1](features) + features)

    old, new = seeded(Bypassed), seeded(Bypassed)
    attacked(old)
    for model in (old, new):
        model.body[1].weight.data.fill_(-0.5)
    assert torch.equal(attacked(old).images, attacked(new).images)


def test_a_lazy_model_is_attacked_and_works_afterwards():
    model = nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(5))
    assert attacked(model).distance.min() > 0 and model(pictures()).shape == (12, 5)


def test_a_remembered_model_can_be_freed():
    attacked(model := seeded(Switched))
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
