import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from rigs.victims import pictures, seeded

import keyfold as kf
from keyfold.core.losses import Goal, dlr, log_odds
from keyfold.threats import parse_threat
from keyfold.threats.norm import unit

THREATS = st.one_of(
    st.floats(0, 1).map(kf.Linf),
    st.floats(0, 5).map(kf.L2),
    st.floats(0, 9).map(kf.L1),
    st.integers(0, 50).map(kf.L0),
    st.integers(0, 5).map(kf.Patch),
    st.floats(3, 70).map(lambda percent: kf.Patch(percent=percent)),
)
QUICK = settings(max_examples=120, deadline=None, derandomize=True)


@QUICK
@given(THREATS, st.integers(0, 99))
def test_confined_and_rounded_points_keep_the_budget(threat, seed):
    origin = pictures(4, seed=seed)
    points = threat.confine(origin, origin + seeded(lambda: torch.randn_like(origin), seed))
    rounded = threat.snap(origin, points)
    for found in (points, rounded, threat.sample(origin, torch.Generator().manual_seed(seed))):
        assert found.min() >= 0 and found.max() <= 1
        assert (threat.size(found - origin) <= threat.budget + 1e-5).all()
    assert threat.allows(threat.size(points - origin)).all() and threat.allows(threat.size(rounded - origin)).all()
    assert torch.equal(rounded, (rounded * 255).round() / 255)


@QUICK
@given(THREATS | st.builds(kf.Spatial, st.floats(0, 180), st.floats(0, 9)))
def test_a_threat_reads_back_from_its_text(threat):
    assert parse_threat(str(threat)) == threat


@pytest.mark.parametrize("levels", [1, 2, 4, 8, 16, 77])
def test_a_change_exactly_on_the_budget_counts(levels):
    values, threat = torch.arange(256.0 - levels).view(-1, 1, 1, 1), kf.Linf(levels / 255)
    origin, moved = values / 255, (values + levels) / 255
    assert threat.allows(threat.size(moved - origin)).all()
    assert torch.equal(threat.snap(origin, threat.project(origin, origin + 1)), moved)


@pytest.mark.parametrize(
    "text",
    [
        "linf:8",
        "linf:1",
        "l3:3",
        "patch:2.5",
        "patch:-1%",
        "spatial:30",
        "spatial:200,1",
        "spatial:1,nan",
        "l0:2.5",
        "l2:-1",
        "l2:nan",
        "l2:1/0",
        "l2:",
        "0.1",
    ],
)
def test_doubtful_threats_are_refused(text):
    with pytest.raises(kf.KeyfoldError):
        parse_threat(text)


def test_l0_counts_pixels_not_planes():
    change = torch.zeros(1, 3, 4, 4)
    change[0, :, 0, 0], change[0, 1, 2, 2] = 1, -0.1
    assert kf.L0().size(change).item() == 2


def test_a_tiny_gradient_still_has_a_direction():
    np.testing.assert_allclose(unit(torch.tensor([[3e-25, 4e-25], [0, 0]])), [[0.6, 0.8], [0, 0]], rtol=1e-6)


def test_losses_match_their_definitions():
    logits, labels = torch.tensor([[3.0, 1, 0, -2, -5]]), torch.tensor([0])
    assert F.softplus(log_odds(logits, Goal(labels))).item() == pytest.approx(F.cross_entropy(logits, labels).item())
    assert dlr(logits, Goal(labels)).item() == pytest.approx(-2 / 3)
    assert dlr(logits, Goal(labels, torch.tensor([4]))).item() == pytest.approx(-8 / 4)
