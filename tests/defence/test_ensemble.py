"""Selection, aggregation and rejection, on networks whose outputs are known."""

import collections

import numpy as np
import pytest
import scipy.special
import torch
from defence.reference import KEY, SECRET, derived, uniforms
from torch import nn

from keyfold.defence import Channel, Ensemble, Layout, Selection
from keyfold.support.errors import DataError, SettingError
from keyfold.support.images import REJECTED
from keyfold.support.seeds import fork_rng

SHAPE = (1, 2, 2)
OPINIONS = [[1.0, 0.0, 0.9], [1.0, 0.0, 0.8], [0.0, 9.0, 8.5], [0.0, -9.0, 0.0]]


class Fixed(nn.Module):
    def __init__(self, logits):
        super().__init__()
        self.logits, self.images = torch.as_tensor(logits), 0

    def forward(self, images):
        self.images += len(images)
        return self.logits.expand(len(images), -1)


def ensemble(opinions, **blocks):
    layout = Layout(channels=(Channel(classifiers=len(opinions)),), **blocks)
    return Ensemble(layout, SHAPE, len(opinions[0]), [Fixed(logits) for logits in opinions], KEY).eval()


def blank(count):
    return torch.zeros(count, *SHAPE)


def test_sum_of_logits():
    np.testing.assert_allclose(ensemble(OPINIONS, aggregation="logits")(blank(1))[0], np.mean(OPINIONS, 0), atol=1e-6)


@pytest.mark.parametrize("name", ["probabilities", "learned"])
def test_sum_of_probabilities_which_is_where_a_learned_rule_starts(name):
    scores = ensemble(OPINIONS, aggregation=name)(blank(1))[0].detach()
    np.testing.assert_allclose(scores.exp(), scipy.special.softmax(OPINIONS, 1).mean(0), atol=1e-6)


def test_a_vote_follows_the_majority_and_probabilities_only_settle_ties():
    def decision(opinions, name):
        return int(ensemble(opinions, aggregation=name).respond(blank(1)).labels)

    assert (decision(OPINIONS[:3], "vote"), decision(OPINIONS[:3], "probabilities")) == (0, 2)
    assert decision([[0.1, 0.0], [0.0, 3.0]], "vote") == 1
    assert decision([[3.0, 0.0], [0.0, 0.1]], "vote") == 0


def test_the_key_fixes_a_selection_and_only_those_networks_run():
    model = ensemble(torch.eye(9), selection=Selection(count=4), aggregation="logits")
    chosen = np.argsort(uniforms(derived(SECRET, "selection"), 9))[:4]
    marks = np.isin(np.arange(9), chosen)
    np.testing.assert_allclose(model(blank(5)), np.tile(marks / 4, (5, 1)))
    assert [member.network.images for member in model.members] == (5 * marks).tolist()
    assert model.layout.keyed and not model.randomised


def test_a_fresh_selection_is_uniform_for_each_image_and_only_those_networks_run():
    model = ensemble(torch.eye(4), selection=Selection(count=2, fresh=True), aggregation="logits")
    with fork_rng(0, torch.device("cpu")):
        drawn = model(blank(3000)) > 0
    assert [member.network.images for member in model.members] == drawn.sum(0).tolist()
    pairs = collections.Counter(map(tuple, drawn.tolist()))
    assert len(pairs) == 6 and all(sum(pair) == 2 and 430 < count < 570 for pair, count in pairs.items())


def test_fresh_draws_do_not_follow_the_global_seed():
    model = ensemble(torch.eye(4), selection=Selection(count=2, fresh=True))

    def after_seeding():
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return model(blank(100))

    assert not torch.equal(after_seeding(), after_seeding())


@pytest.mark.parametrize("name", ["probabilities", "logits", "vote", "learned"])
def test_a_network_that_was_not_drawn_has_no_say(name):
    model = ensemble(5 * torch.eye(3), selection=Selection(count=1, fresh=True), aggregation=name)
    labels = model.respond(blank(200)).labels
    assert labels.bincount(minlength=3).tolist() == [member.network.images for member in model.members]


def test_one_firm_dissenter_brings_a_rejection():
    agreed, split = ([[5.0, 0.0], [5.0, 0.0], last] for last in ([5.0, 0.0], [0.0, 5.0]))
    decisions = []
    for opinions in (agreed, split):
        model = ensemble(opinions, reject=0.05)
        model.threshold.fill_(-1)
        decisions.append(int(model.respond(blank(1)).labels))
    assert decisions == [0, REJECTED]


def test_the_control_keeps_size_filter_and_randomness_but_no_key():
    fresh = Layout.kda(6, selection=Selection(count=3, fresh=True), noise=0.1)
    control = fresh.unkeyed()
    assert not control.keyed and control.but(channels=fresh.channels) == fresh and len(control.members) == 6
    fixed = Layout.kda(6, selection=Selection(count=3)).unkeyed()
    assert not fixed.keyed and len(fixed.members) == 3


def test_what_cannot_work_is_refused():
    with pytest.raises(SettingError, match="more than the 3"):
        Layout.kda(3, selection=Selection(count=4))
    with pytest.raises(SettingError, match="limit"):
        Layout(channels=(Channel(classifiers=200),) * 2)
    with pytest.raises(SettingError, match="pixels a side"):
        Layout.kda(3).check_size((3, 4000, 4000))
    with pytest.raises(DataError, match="1×2×2"):
        ensemble(OPINIONS)(torch.zeros(1, 3, 2, 2))
