"""The tuned oracle against running the model by hand."""

import pytest
import torch
import torch.nn.functional as F
from rigs.victims import DEVICES, Wrapped, pictures, seeded
from torch import nn

import keyfold as kf
from keyfold.core.losses import Goal, log_odds
from keyfold.core.oracle import Access, open_oracle


class Net(nn.Module):
    """A convolution and a batch norm, wired by `body`, and a head behind `.view`."""

    def __init__(self, body, **norm):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3, **norm), nn.Linear(105, 5)
        self.body = body
        for tensor in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            tensor.data.uniform_(0.5, 1.5)

    def forward(self, images):
        return self.head(self.body(self, images).tanh().view(len(images), -1))


def bypassed(net, images):
    features = net.conv(images)
    return net.norm(features) + features


def weight_normed():
    net = Net(lambda net, images: net.norm(net.conv(images)))
    nn.utils.parametrizations.weight_norm(net.conv)
    return net


NETS = {
    "folded": lambda: Net(lambda net, images: net.norm(net.conv(images))),
    "no affine": lambda: Net(lambda net, images: net.norm(net.conv(images)), affine=False, eps=0.1),
    "used twice": lambda: Net(bypassed),
    "in place between": lambda: Net(lambda net, images: net.norm(net.conv(images).relu_())),
    "shared convolution": lambda: Net(lambda net, images: net.conv(net.norm(net.conv(images)))),
    "shared norm": lambda: Net(lambda net, images: net.norm(net.conv(net.norm(images)))),
    "normalises in place": lambda: Net(lambda net, images: net.conv(images.sub_(0.5))),
    "computed weight": weight_normed,
    "double": lambda: Wrapped(Net(bypassed).double(), before=torch.Tensor.double),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NETS)
def test_tuned_equals_naive(name, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, images = seeded(NETS[name]).eval().to(device), pictures(45).to(device)
    goal = Goal(torch.arange(45, device=device) % 5)
    points = images.clone().requires_grad_()
    logits = model(points.clone()).float()
    (gradient,) = torch.autograd.grad(log_odds(logits, goal).sum(), points)
    with open_oracle(model, images) as oracle:
        oracle.passes.chunk = 20
        torch.testing.assert_close(oracle.respond(images).scores, logits, rtol=1e-4, atol=1e-5)
        exact = oracle.through(oracle.path, reduce=False).gradient(images, goal, log_odds).gradient
        torch.testing.assert_close(exact, gradient, rtol=1e-4, atol=1e-5)
        # Where the hardware has bfloat16, this one uses it.
        fast = oracle.through(oracle.path).gradient(images, goal, log_odds).gradient
        assert F.cosine_similarity(fast.flatten(1), gradient.flatten(1)).median() > 0.99
    assert torch.equal(images.cpu(), pictures(45))


def test_shortcuts_are_taken_unless_plain():
    model, seen = seeded(NETS["folded"]), []
    model.norm.register_forward_hook(lambda _, given, out: seen.append((out is given[0], out.is_contiguous())))
    with open_oracle(model, pictures()) as oracle:
        oracle.respond(pictures(40))
        oracle.respond(pictures(40), plain=True)
    assert seen[-2:] == [(True, False), (False, True)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["folded", "used twice"])
def test_bfloat16_keeps_a_small_change_and_never_gives_the_verdict(name, device, monkeypatch):
    monkeypatch.setattr("keyfold.core.shortcuts._GPU_BUSY_BYTES", 0)
    monkeypatch.setattr("keyfold.core.passes.has_fast_bfloat16", lambda _: True)
    model, images = seeded(NETS[name]).eval().to(device), pictures(64).to(device)
    labels = model(images).argmax(1)
    with open_oracle(model, images) as oracle:
        assert not oracle.through(oracle.path).settles(oracle.passes.chunk)
    reduced = kf.attack(model, images, labels, "l2", "fmn", seed=0)
    monkeypatch.setattr("keyfold.core.passes.has_fast_bfloat16", lambda _: False)
    exact = kf.attack(model, images, labels, "l2", "fmn", seed=0)
    assert reduced.success.all() and (reduced.distance / exact.distance).median() < 1.02


def test_a_plain_function_leaves_its_modules_as_they_were():
    model = seeded(NETS["folded"]).train()
    before = model.norm.running_mean.clone()
    with open_oracle(lambda images: model(images), pictures()) as oracle:
        scores = oracle.respond(pictures()).scores
    assert model.training and model.norm.training and torch.equal(model.norm.running_mean, before)
    torch.testing.assert_close(scores, model.eval()(pictures()))


def test_access_is_enforced():
    with open_oracle(seeded(NETS["folded"]), pictures()) as oracle:
        assert oracle.limited(Access.LABELS).limited(Access.GRADIENTS).respond(pictures()).scores is None
        with pytest.raises(kf.KeyfoldError, match="no access to gradients"):
            oracle.limited(Access.SCORES).gradient(pictures(), Goal(torch.zeros(12).long()), log_odds)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("resnet", "must be callable"),
        (lambda images: images, "one logit for each class"),
        (lambda images: {"a": images, "b": images}, "no 'logits'"),
        (lambda images: None, "returns NoneType"),
        (lambda images: images.flatten(1) / 0, "NaN or infinite"),
    ],
)
def test_a_useless_model_is_named(model, message):
    with pytest.raises(kf.KeyfoldError, match=message), open_oracle(model, pictures()):
        pass


def test_a_class_that_is_ruled_out_hides_no_randomness():
    model = seeded(NETS["folded"]).eval()

    def masked(images):
        return model(images + 0.1 * torch.randn_like(images)).index_fill(1, torch.tensor(0), -1e9)

    with open_oracle(masked, pictures()) as oracle:
        assert oracle.randomised


@pytest.mark.parametrize("per_image", [False, True])
def test_draws_share_a_pass_only_if_each_image_gets_its_own(per_image):
    class Noisy(kf.Victim):
        randomised, draws_per_image = True, per_image

        def forward(self, images):
            sizes.append(len(images))
            noise = torch.randn(len(images) if per_image else 1)
            return torch.stack([images.mean((1, 2, 3)) + noise, torch.zeros(len(images))], 1)

    sizes, images = [], torch.tensor([0.0, 1.0]).view(2, 1, 1, 1)
    with open_oracle(Noisy(), images) as oracle:
        sizes.clear()
        rates = oracle.hit_rate(images, Goal(torch.zeros(2, dtype=torch.long)), draws=400)
    assert rates.tolist() == pytest.approx([0.5, 0.159], abs=0.07) and (max(sizes) > 2) == per_image
