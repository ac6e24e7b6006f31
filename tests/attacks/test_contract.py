"""What every attack promises, in every norm and on every device."""

import copy
import io
import random
from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from rigs.victims import ATTACKS, DEVICES, Wrapped, decisions, network, pictures

import keyfold as kf
from keyfold.core.oracle import Access
from keyfold.core.victim import Response, Victim
from keyfold.support.images import REJECTED


class Setup:
    def __init__(self, method, threat, device):
        self.method, self.threat, self.device = method, threat, device
        self.use(network(), pictures())

    def use(self, model, images):
        self.model, self.images = model.to(self.device), images.to(self.device)
        self.labels = decisions(self.model, self.images)

    def run(self, **changes):
        own = {name: getattr(self, name) for name in ("model", "images", "labels", "threat", "method")}
        return kf.attack(**own | {"seed": 0} | changes)

    def check(self, result, target=None):
        """Measure the result again, in NumPy and double precision."""
        found = result.images.cpu().double().numpy()
        change = np.abs(found - self.images.cpu().double().numpy())
        sizes = {
            "linf": change.max((1, 2, 3)),
            "l2": np.sqrt(np.square(change).sum((1, 2, 3))),
            "l1": change.sum((1, 2, 3)),
            "l0": (change > 0).any(1).sum((1, 2)),
            "patch": np.array([np.ptp(np.argwhere(one.any(0)), 0).max() + 1 if one.any() else 0 for one in change]),
        }[self.threat.name]
        assert found.min() >= 0 and found.max() <= 1
        assert (sizes <= self.threat.radius * (1 + 2e-6)).all()
        np.testing.assert_allclose(result.distance.cpu(), sizes, rtol=1e-5, atol=1e-7)
        answers = decisions(self.model, result.images)
        assert torch.equal(result.success, answers != self.labels if target is None else answers == target)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    # With TF32, the checks here would disagree with one another about images next to a boundary.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


@pytest.fixture(params=ATTACKS)
def case(request, device):
    return Setup(*ATTACKS[request.param], device)


def tensors_of(result):
    return [getattr(result, field.name) for field in fields(result) if field.name != "method"]


def only(able):
    return pytest.mark.parametrize("case", [name for name, pair in ATTACKS.items() if able(pair[0])], indirect=True)


@pytest.mark.parametrize("stop_early", [True, False])
def test_results_are_legal_and_truthful(case, stop_early):
    before = case.images.clone()
    result = case.run(stop_early=stop_early)
    case.check(result)
    assert result.success.any()
    assert torch.equal(case.images, before)


@only(lambda method: method.minimal)
def test_no_budget(case):
    case.threat = type(case.threat)()
    result = case.run()
    case.check(result)
    assert result.success.float().mean() > 0.7


@only(lambda method: method.targeted)
def test_targets(case):
    with torch.no_grad():
        target = case.model(case.images).topk(2).indices[:, 1]
    result = case.run(target=target)
    case.check(result, target)
    assert result.success.any()


def test_a_start_outside_the_budget_is_brought_in(case):
    case.check(case.run(start=case.images.roll(1, 0)))


def test_a_budget_of_zero_changes_nothing(case):
    result = case.run(threat=type(case.threat)(0))
    assert torch.equal(result.images, case.images)
    assert not result.success.any()


@pytest.mark.parametrize("scale", [lambda images: images * 255, lambda images: (images - 0.5) / 0.2])
def test_unscaled_images_are_refused(case, scale):
    with pytest.raises(kf.KeyfoldError, match="move normalisation into the model"):
        case.run(images=scale(case.images))


def test_a_model_in_training_is_attacked_as_in_evaluation_and_left_alone(case):
    expected = case.run()
    case.model.train()[0].eval()
    case.model[0].weight.grad = torch.ones_like(case.model[0].weight)
    case.model[1].weight.requires_grad_(False)

    def state():
        flags = [module.training for module in case.model.modules()]
        gradients = [(p.requires_grad, p.stride(), p.grad is None or p.grad.tolist()) for p in case.model.parameters()]
        return flags, gradients, {name: value.tolist() for name, value in case.model.state_dict().items()}

    def fail_at_last(logits):
        if failing.seen > 20:
            raise KeyboardInterrupt
        return logits

    before, failing = state(), Wrapped(case.model, after=fail_at_last)
    assert torch.equal(case.run().images, expected.images)
    with pytest.raises(KeyboardInterrupt):
        case.run(model=failing)
    assert state() == before


def test_success_is_that_of_the_png_file(case):
    def reloaded(image):
        file = io.BytesIO()
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).cpu().numpy()).save(file, "png")
        return torch.tensor(np.array(Image.open(file))).permute(2, 0, 1)

    result = case.run(images=(case.images * 255).round().byte(), eight_bit=True)
    files = torch.stack([reloaded(image) for image in result.images]).div(255).to(case.device)
    assert torch.equal(files, result.images)
    case.check(replace(result, images=files))
    assert result.success.any()


def test_eight_bit_examples_keep_the_bits_of_unchanged_values(case):
    images = (case.images * 255).round() * (1 / 255)
    result = case.run(images=images, eight_bit=True)
    same_level = (result.images * 255).round() == (images * 255).round()
    assert result.success.any() and torch.equal(result.images[same_level], images[same_level])


@only(lambda method: method.access == Access.GRADIENTS)
@pytest.mark.parametrize("fault", [0.0, float("nan"), float("inf")])
def test_a_broken_gradient_stays_with_its_image(case, fault):
    # Every other image is dark, and darkness breaks the gradient.
    case.use(case.model, case.images * (torch.arange(12, device=case.device) % 2)[:, None, None, None])

    def break_gradient(images):
        if images.requires_grad:
            dark = images.detach().mean((1, 2, 3), keepdim=True) < 0.25
            images.register_hook(lambda gradient: gradient.masked_fill(dark, fault))
        return images

    result = case.run(model=Wrapped(case.model, before=break_gradient))
    case.check(result)
    assert result.success[1::2].any()
    assert torch.equal(result.success[1::2], case.run().success[1::2])


def test_images_that_meet_the_goal_come_back_unchanged(case):
    case.labels[:3] = (case.labels[:3] + 1) % 5
    result = case.run()
    assert torch.equal(result.images[:3], case.images[:3])
    assert result.success[:3].all() and not result.distance[:3].any() and not result.queries[:3].any()
    if not case.method.minimal:
        assert case.run(stop_early=False).distance[:3].all()


def test_a_model_that_cannot_be_fooled_ends_in_failure(case):
    lead = torch.tensor([1000.0, 0, 0, 0, 0], device=case.device)
    case.use(Wrapped(case.model, after=lambda logits: logits + lead), case.images[:2])
    result = case.run()
    case.check(result)
    assert not result.success.any()


@only(lambda method: method.access == Access.LABELS and method.targeted)
def test_images_with_no_starting_point_fail_alone(case):
    with torch.no_grad():
        case.model[-1].bias[4] = -1000
        case.use(case.model, case.images)
        target = case.model(case.images).topk(2).indices[:, 1]
    target[:2] = 4
    result = case.run(target=target)
    case.check(result, target)
    assert not result.success[:2].any() and result.success.any()


@pytest.mark.parametrize(("shape", "classes"), [((1, 9, 4), 2), ((3, 3, 11), 3), ((1, 1, 1), 2), ((2, 1, 6), 1000)])
def test_any_shape_and_number_of_classes(case, shape, classes):
    case.use(network(shape, classes), pictures(12, shape))
    case.threat = type(case.threat)(min(case.threat.radius, case.threat.widest(shape)))
    case.check(case.run())


def test_one_image_and_none(case):
    case.use(case.model, case.images[:1])
    case.check(case.run())
    assert case.run(images=case.images[:0], labels=case.labels[:0]).images.shape == (0, 3, 5, 7)


def test_the_model_is_followed_to_its_device(case):
    result = case.run(images=case.images.cpu(), labels=case.labels.cpu())
    assert {part.device.type for part in tensors_of(result)} == {"cpu"}
    assert {parameter.device.type for parameter in case.model.parameters()} == {case.device}
    assert torch.equal(result.success, case.run().success.cpu())


def test_wrapped_logits_give_the_same_result(case):
    expected = case.run()
    for wrap in (lambda z: (z, None), lambda z: {"logits": z, "loss": 0}, lambda z: SimpleNamespace(logits=z)):
        assert torch.equal(case.run(model=Wrapped(case.model, after=wrap)).images, expected.images)


def test_softmax_hides_nothing(case):
    # Gradients must pass a softmax that has saturated. Queries can only see what float32 still holds.
    scale = 300 if case.method.access == Access.GRADIENTS else 4
    expected = case.run(model=Wrapped(case.model, after=lambda logits: logits * scale))
    result = case.run(model=Wrapped(case.model, after=lambda logits: (logits * scale).softmax(1)))
    assert torch.equal(result.success, expected.success)


def test_a_lucky_draw_is_no_success(case):
    def sometimes_wrong(logits):
        lucky = torch.rand(len(logits), 1, device=logits.device) < 0.15
        return logits + torch.randn_like(logits) + 1000 * torch.eye(5, device=logits.device)[lucky[:, 0].long()]

    noisy = Wrapped(case.model, after=sometimes_wrong)
    assert not case.run(model=noisy, images=case.images[:2], labels=[0, 0]).success.any()


def test_a_rejection_is_no_success(case):
    class Declining(Victim):
        def __init__(self):
            super().__init__()
            self.inner = case.model

        def forward(self, images):
            return self.inner(images)

        def respond(self, images):
            scores = self(images)
            return Response(torch.where(scores.argmax(1) == kept, kept, REJECTED), scores)

    kept = int(case.labels.mode().values)
    rows = case.labels == kept
    assert not case.run(model=Declining(), images=case.images[rows], labels=case.labels[rows]).success.any()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_no_result_holds_a_graph(case, mode):
    with mode():
        result = case.run(images=case.images.clone().requires_grad_())
    assert result.success.any()
    assert not any(part.requires_grad for part in tensors_of(result))


def test_global_generators_are_untouched(case):
    def states():
        on_gpu = torch.cuda.get_rng_state().tolist() if case.device == "cuda" else None
        return torch.get_rng_state().tolist(), on_gpu, np.random.get_state()[1].tolist(), random.getstate()

    before = copy.deepcopy(states())
    case.run(seed=None)
    assert states() == before


@only(lambda method: "queries" in method.settings)
@pytest.mark.parametrize("budget", [1, 2, 17, 70])
def test_query_budgets_are_hard(case, budget):
    lead = torch.tensor([0.0, 0, 0, 0, 2], device=case.device)
    case.use(Wrapped(case.model, after=lambda logits: logits + lead), case.images[:1])
    settings = {"method": replace(case.method, queries=budget), "stop_early": False}
    case.model.seen = 0
    result = case.run(**settings)
    assert 0 < result.queries.item() <= budget
    if case.device == "cpu":  # a GPU pads its batches
        # Beyond the budget: at most three passes to study the model, and the final check.
        assert 0 < case.model.seen - result.queries.item() <= 4
