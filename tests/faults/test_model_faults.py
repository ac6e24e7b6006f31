"""Models that are not what an attack assumes: each gets the figure of its plain twin, or none."""

import copy
import io
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from rigs.victims import Wrapped, decisions, seeded
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint

import keyfold as kf
from keyfold.defence import Layout
from keyfold.serving.export import export_onnx

WHITE = {"attackers": ["white_box"], "effort": "quick"}
THREAT = kf.Linf(0.06)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def kinds(report):
    return {finding.kind for finding in report.findings}


def fitted(build, images, labels, scale=1, epochs=4):
    def fit():
        net = build()
        optimiser = torch.optim.Adam(net.parameters(), 0.005)
        for rows in torch.cat([torch.randperm(len(labels)) for _ in range(epochs)]).split(64):
            optimiser.zero_grad()
            F.cross_entropy(net(images[rows] / 255 * scale), labels[rows]).backward()
            optimiser.step()
        return net.eval()

    return seeded(fit)


def small_net(**norm):
    layers = nn.Conv2d(1, 8, 5, 2), nn.BatchNorm2d(8, **norm), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(288, 10))


@pytest.fixture(scope="module")
def net(small_data):
    return fitted(small_net, *small_data.train)


@pytest.fixture(scope="module")
def test(small_data):
    images, labels = small_data.test[:60]
    return images / 255, labels


@pytest.fixture(scope="module")
def honest(net, test):
    """The accuracy that PGD leaves the plain network."""
    left = 1 - kf.attack(net, *test, THREAT, "pgd", seed=0).success.float().mean().item()
    assert left < (decisions(net, test[0]) == test[1]).float().mean() - 0.25
    return left


def statically_quantised(net, images):
    wrapped = quantization.QuantWrapper(quantization.fuse_modules(copy.deepcopy(net), [["0", "1", "2"]])).eval()
    wrapped.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    prepared = quantization.prepare(wrapped)
    prepared(images)
    return quantization.convert(prepared)


def reloaded(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def compiled(net, images):
    model = torch.compile(copy.deepcopy(net), backend="aot_eager")
    model(images)
    return model


def only_sizes(net, allowed):
    def model(images):
        assert allowed(len(images)), "wrong batch"
        return net(images)

    return model


def hard(logits):
    return torch.zeros_like(logits).scatter(1, logits.argmax(1, keepdim=True), 1.0)


FORMS = {
    "static int8": statically_quantised,
    "scripted int8": lambda net, x: reloaded(torch.jit.trace(statically_quantised(net, x), x)),
    "dynamic int8": lambda net, x: quantization.quantize_dynamic(net),
    "no_grad": lambda net, x: torch.no_grad()(lambda images: net(images)),
    "inference_mode": lambda net, x: torch.inference_mode()(lambda images: net(images)),
    "rounded input": lambda net, x: Wrapped(net, before=lambda images: (images * 255).round() / 255),
    "input cast to bytes": lambda net, x: Wrapped(net, before=lambda x: (x * 255 + 0.5).to(torch.uint8).float() / 255),
    "detached output": lambda net, x: Wrapped(net, after=torch.Tensor.detach),
    "rounded to its own range": lambda net, x: Wrapped(
        net, before=lambda x: (x / (step := x.amax((1, 2, 3), keepdim=True) / 255)).round() * step
    ),
    "partly under no_grad": lambda net, x: lambda images: torch.no_grad()(net)(images) + 1e-3 * images[:, 0, 14, :10],
    "a saturated ensemble": lambda net, x: lambda images: sum((k * net(images)).softmax(1) for k in (60, 61)) / 2,
    "exported": lambda net, x: torch.export.export(net, (x[:6],)).module(),
    "exported program": lambda net, x: torch.export.export(net, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)),
    "compiled": compiled,
    "frozen script": lambda net, x: torch.jit.freeze(torch.jit.script(net)),
    "scripted softmax": lambda net, x: torch.jit.trace(Wrapped(net, after=lambda z: (500 * z).softmax(1)), x),
    "traced by fx": lambda net, x: torch.fx.symbolic_trace(net),
    "checkpointed": lambda net, x: lambda images: checkpoint(net, images, use_reentrant=False),
    "checkpointed, reentrant": lambda net, x: lambda images: checkpoint(net, images, use_reentrant=True),
    "batches of 10": lambda net, x: lambda images: net[-1](net[:4](images).reshape(10, -1)),
    "batches of 1": lambda net, x: only_sizes(net, lambda size: size == 1),
    "batches up to 20": lambda net, x: only_sizes(net, lambda size: size <= 20),
    "squeezed": lambda net, x: Wrapped(net, after=torch.squeeze),
    "probabilities by hand": lambda net, x: Wrapped(
        net, after=lambda z: (e := (500 * (z - z.amax(1, keepdim=True))).exp()) / e.sum(1, keepdim=True)
    ),
    "percentages": lambda net, x: Wrapped(net, after=lambda z: 100 * (500 * z).log_softmax(1).exp()),
    "log of softmax": lambda net, x: Wrapped(net, after=lambda z: (500 * z).softmax(1).log()),
    "one-hot decisions": lambda net, x: Wrapped(net, after=hard),
    "labels": lambda net, x: Wrapped(net, after=lambda z: z.softmax(1).argmax(1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_pgd_is_as_strong_on_any_form_of_a_model(net, test, honest, form):
    result = kf.attack(FORMS[form](net, test[0]), *test, THREAT, "pgd", seed=0)
    assert 1 - result.success.float().mean() == pytest.approx(honest, abs=0.035)


@pytest.mark.parametrize("form", ["static int8", "exported", "checkpointed", "batches up to 20", "labels"])
def test_the_audit_is_as_strong_on_any_form_of_a_model(net, test, honest, form):
    report = kf.audit(FORMS[form](net, test[0]), test, THREAT, **WHITE)
    assert honest - 0.06 <= report.robust_accuracy["white_box"] <= honest + 0.03


def test_an_input_that_is_thresholded_gets_a_gradient(net, test):
    model = Wrapped(net, before=lambda images: (images > 0.3).float())
    attacked = kf.attack(model, *test, kf.Linf(0.15), "pgd", seed=0).success.float().mean()
    assert attacked > (decisions(model, test[0]) != test[1]).float().mean() + 0.25


def linear(count=100, seed=0):
    """Two classes: the weights, images, their labels, and which images hold within L∞ 0.02."""
    generator = torch.Generator().manual_seed(seed)
    weight, images = torch.randn(30, generator=generator), 0.3 + 0.4 * torch.rand(count, 1, 5, 6, generator=generator)
    score = (images.flatten(1) - 0.5) @ weight
    return weight, images, (score > 0).long(), score.abs() > 0.02 * weight.abs().sum()


def test_a_model_with_no_gradient_gets_no_white_box_figure():
    weight, images, labels, _ = linear(20)

    def model(x):
        score = (x.detach().flatten(1).numpy() - 0.5) @ weight.numpy()
        return np.stack([-score, score], 1)

    with pytest.raises(kf.KeyfoldError, match=r"no gradients.*Square"):
        kf.attack(model, images, labels, "linf:0.02", "pgd")
    report = kf.audit(model, (images, labels), "linf:0.02", attackers="white_box,score_queries", effort="quick")
    assert report.robust_accuracy["white_box"] is None and "no gradients" in report.not_run["white_box"]
    assert report.robust_accuracy["score_queries"] < 1


@pytest.mark.parametrize(
    "head",
    [lambda z: z, lambda z: z[:, None], torch.sigmoid, lambda z: (900 * z).sigmoid(), torch.tanh, lambda z: z > 0],
    ids=["logit", "column", "sigmoid", "saturated sigmoid", "tanh", "decision"],
)
def test_one_output_for_two_classes_gives_the_closed_form(head):
    weight, images, labels, holds = linear()
    report = kf.audit(lambda x: head((x.flatten(1) - 0.5) @ weight), (images, labels), "linf:0.02", **WHITE)
    assert report.clean_accuracy == 1 and report.per_image.robust["white_box"] == holds.tolist()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, images, signs):
        ctx.signs = signs
        return images.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.signs, None


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("sign", [-1.0, torch.arange(6.0) % 2], ids=["reversed", "half hidden"])
def test_a_gradient_that_misleads_on_a_few_images_is_found_on_every_seed(seed, sign):
    weight, images, _, _ = linear()
    weight[0] = 0
    score = (images.flatten(1) - 0.5) @ weight
    reach = score.abs() / (0.02 * weight.abs().sum())
    images[reach.where(reach < 1, 0).topk(5).indices, 0, 0, 0] = 0.05

    def model(x):
        score = (Reversed.apply(x, torch.where(x[:, :1, :1, :1] < 0.15, sign, 1.0)).flatten(1) - 0.5) @ weight
        return torch.stack([-score, score], 1)

    report = kf.audit(model, (images, (score > 0).long()), "linf:0.02", seed=seed, **WHITE)
    assert report.per_image.robust["white_box"] == (reach > 1).tolist()


class Mirroring(nn.Module):
    def __init__(self, net, coin):
        super().__init__()
        self.net, self.coin, self.own = net, coin, np.random.default_rng(0)

    def forward(self, images):
        return self.net(images.flip(3) if self.coin(self) else images)


COINS = {
    "torch": lambda _: torch.rand(()) < 0.5,
    "rare": lambda _: random.random() < 0.001,
    "its own generator": lambda model: model.own.random() < 0.001,
    "the system's": lambda _: random.SystemRandom().random() < 0.2,
}


@pytest.mark.parametrize("coin", COINS)
def test_randomness_is_always_recognised(net, test, coin):
    for seed in range(4):
        report = kf.audit(Mirroring(net, COINS[coin]), test, "linf:0", limit=8, seed=seed, **WHITE)
        assert "randomised" in kinds(report)


@pytest.mark.parametrize("kind", ["batch norm", "the batch's mean"])
def test_each_image_is_judged_alone(small_data, net, test, kind):
    model = Wrapped(net, before=lambda images: images - images.mean() + 0.28)
    if kind == "batch norm":
        model = fitted(lambda: small_net(track_running_stats=False), *small_data.train, epochs=2)
    images, labels = test[0][:24], test[1][:24]

    def right_alone(points):
        return torch.cat([decisions(model, one) for one in points.split(1)]) == labels

    result = kf.attack(model, images, labels, kf.Linf(0.03), kf.attacks.PGD(10), seed=0)
    assert torch.equal(result.success, ~right_alone(result.images))
    report = kf.audit(model, (images, labels), kf.Linf(0.03), **WHITE)
    assert report.per_image.clean == right_alone(images).tolist() and "batch_dependent" in kinds(report)


def test_a_wrapper_keeps_the_gradient_paths_and_rejections(trained, small_data):
    base = trained("kda")
    recipe = base.recipe.but(layout=Layout.kda(3, reject=0.2))
    model = kf.Classifier(recipe, base.architecture, base.classes, base.preprocessing, kf.Key(bytes(range(32))))
    model.load_state_dict(base.state_dict())
    model.threshold.copy_(model.support(small_data.val.images).detach().quantile(0.2))
    forms = model, nn.Sequential(model), lambda images: {"logits": model.forward(images)}
    bare, *wrapped = (kf.audit(one, small_data.test[:16], "linf:0.1", **WHITE) for one in forms)
    assert (model.predict(small_data.test.images[:16]).labels == kf.REJECTED).any()
    assert all(one.per_image == bare.per_image for one in wrapped)
    assert "forward" not in vars(model)


def test_a_limit_takes_each_class_of_sorted_images(net, small_data):
    images, labels = small_data.test[small_data.test.labels.argsort()]
    report = kf.audit(net, (images, labels), "linf:0", limit=20, **WHITE)
    assert len(set(report.per_image.label)) == 10


def test_onepixel_starts_where_it_is_told(net, test):
    found = kf.attack(net, *test, kf.L0(12), "pgd", seed=0)
    method = kf.attacks.OnePixel(population=4, queries=4, labels_only=True)
    again = kf.attack(net, *test, kf.L0(12), method, start=found.images, seed=0)
    assert (
        again.success[found.success].all() and not kf.attack(net, *test, kf.L0(12), method).success[found.success].all()
    )


@pytest.mark.parametrize(("scale", "shift", "options"), [(255, 0, "--std 0.00392157"), (2, -1, "--mean 0.5 --std 0.5")])
def test_another_input_convention_stops_the_audit(net, small_data, scale, shift, options):
    model = Wrapped(net, before=lambda images: (images - shift) / scale)
    with pytest.raises(kf.KeyfoldError, match=options):
        kf.audit(model, small_data.test, THREAT, **WHITE)


@pytest.mark.parametrize("first", [0, 1])
def test_numbered_folders_take_the_order_that_fits_the_model(tmp_path, first):
    names = [str(number) for number in range(first, first + 12)]
    for output, name in enumerate(sorted(names)):
        (tmp_path / name).mkdir()
        for number in range(4):
            pixels = np.random.default_rng([output, number]).integers(0, 100, (12, 12), np.uint8)
            pixels[output] = 255
            Image.fromarray(pixels).save(tmp_path / name / f"{number}.png")
    report = kf.audit(lambda images: 10 * images.mean((1, 3)) - 5, tmp_path, "linf:0.01", **WHITE)
    assert report.clean_accuracy == 1 and report.classes == sorted(names) and "class_order" in kinds(report)


def test_rounding_errors_outside_the_pixel_range_are_clamped(net, test):
    images, labels = test
    with warnings.catch_warnings(action="error"):
        result = kf.attack(net, images - 3e-8, labels, THREAT, "fgsm")
    assert result.images.min() == 0 and torch.equal(result.success, kf.attack(net, *test, THREAT, "fgsm").success)


def test_a_budget_that_covers_every_image_is_refused(net, test):
    for call in (lambda: kf.attack(net, *test, "l2:128"), lambda: kf.audit(net, test, "l2:128")):
        with pytest.raises(kf.KeyfoldError, match="covers every image"):
            call()


def headed(outputs, after):
    return Wrapped(seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, outputs))), after=after)


@pytest.mark.parametrize("after", [lambda z: z.softmax(1), torch.sigmoid, hard], ids=["softmax", "sigmoid", "decision"])
def test_training_takes_the_logits_behind_other_outputs(small_data, after, tmp_path):
    bare = kf.Recipe(layout=kf.defence.Layout(tone=True), examples=kf.training.Adversarial())
    options = {"recipe": bare, "threat": "linf:0.05", "epochs": 1, "seed": 0, "device": "cpu"}
    plain, model = (kf.train(small_data, arch=headed(10, end), **options) for end in (lambda z: z, after))
    kf.save(model, tmp_path / "model")
    expected = plain.predict(small_data.test.images).labels
    for one in (model, kf.load(tmp_path / "model", arch=headed(10, after))):
        assert (one.predict(small_data.test.images).labels == expected).float().mean() > 0.97


def test_training_keeps_a_single_sigmoid_and_exports_it(small_data, tmp_path):
    images, labels = small_data.train
    arch = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 1), nn.Sigmoid()))
    model = kf.train((images, (labels > 4).long()), "plain", arch=arch, epochs=8, device="cpu")
    assert model.members[0].network.inner[1].out_features == 1
    assert (model.predict(images).labels == (labels > 4)).float().mean() > 0.8
    export_onnx(model, tmp_path / "model.onnx")
    assert torch.equal(kf.open_model(str(tmp_path / "model.onnx")).predict(images).labels, model.predict(images).labels)


def test_adversarial_training_attacks_a_network_that_rounds_its_input(small_data):
    def robust_accuracy(before):
        arch = Wrapped(seeded(small_net), before=before)
        model = kf.train(small_data, arch=arch, threat="linf:0.1", tone=False, epochs=2, seed=0, device="cpu")
        return 1 - kf.attack(model, *small_data.test, "linf:0.1", kf.attacks.PGD(10), seed=0).success.float().mean()

    assert robust_accuracy(lambda x: (x * 255).round() / 255) > robust_accuracy(lambda x: x) - 0.05


def test_observers_of_a_quantiser_are_left_as_they_were(net, test, honest):
    model = quantization.QuantWrapper(copy.deepcopy(net)).train()
    model.qconfig = quantization.get_default_qat_qconfig(torch.backends.quantized.engine)
    model = quantization.prepare_qat(model).eval()
    model(test[0])
    before = copy.deepcopy(model.state_dict())
    result = kf.attack(model, test[0][:20], test[1][:20], THREAT, kf.attacks.PGD(5), seed=0)
    assert result.success.any() and all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_a_float_network_that_could_be_quantised_raises_no_doubt(net, test):
    model = Wrapped(net, after=lambda logits: model.adder.add(logits, logits))
    model.adder = torch.ao.nn.quantized.FloatFunctional()
    assert kinds(kf.audit(model, test, THREAT, **WHITE)) == {"few_images"}


def test_features_in_place_of_logits_are_at_chance_for_the_datas_classes(net, small_data):
    def features_first(images):
        # The first of 32 outputs are the logits, and the others win on all images but those of one class.
        last = 1e4 * (net(images).argmax(1) != 1) - 100
        return torch.cat([net(images), last[:, None].expand(-1, 22)], 1), net(images)

    with pytest.raises(kf.KeyfoldError, match=r"chance.*first of its outputs"):
        kf.audit(features_first, small_data.test, THREAT, **WHITE)
