"""Aiming at several classes side by side finds what aiming at them one after another does."""

import pytest
import torch
from rigs.victims import DEVICES, decisions, network, pictures

import keyfold as kf
from keyfold.core.losses import Goal
from keyfold.core.shortcuts import Survey


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("method", "threat", "stop_early"),
    [
        (kf.attacks.FAB(20, 4), kf.L2(), True),
        (kf.attacks.FAB(20, 4), kf.Linf(0.03), True),
        (kf.attacks.APGD(30, loss="margin"), kf.Linf(0.03), True),
        (kf.attacks.APGD(30, loss="margin"), kf.Linf(0.03), False),
    ],
)
def test_side_by_side_equals_one_by_one(monkeypatch, device, method, threat, stop_early):
    model, images = network().to(device), pictures(24).to(device)
    labels = decisions(model, images)

    def attacked(chunk):
        monkeypatch.setattr(Survey, "chunk", lambda *_: chunk)
        monkeypatch.setattr("keyfold.core.passes.has_fast_bfloat16", lambda _: False)
        return kf.attack(model, images, labels, threat, method, stop_early=stop_early, seed=0)

    together, apart = attacked(1024), attacked(2)
    assert torch.equal(together.success, apart.success) and together.success.any()
    if threat.budget is None:
        torch.testing.assert_close(together.distance, apart.distance, rtol=0.05, atol=0)
    else:
        assert not together.success.all()
    if not stop_early:
        assert together.queries.tolist() == apart.queries.tolist() == [4 * 31] * 24
        with torch.no_grad():
            margins = [Goal(labels).margin(model(one.images)) for one in (together, apart)]
        torch.testing.assert_close(*margins, atol=0.02, rtol=0)
