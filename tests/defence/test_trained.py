"""Every block through training, a bundle and the command."""

from dataclasses import replace

import pytest
import safetensors.torch
import torch
from defence.reference import KEY, SECRET

import keyfold as kf
from keyfold import defence
from keyfold.defence import Channel, Layout, Selection
from keyfold.support.seeds import fork_rng

TRANSFORMS = (defence.Identity(), defence.DFT(), defence.DWT(), defence.Projection(keep=0.8), defence.Learnable())
SCRAMBLERS = (defence.Noise(), defence.Sampling(), defence.Permutation(), defence.SecretBands(), defence.SignFlips())
MIXED = tuple(Channel(transform=one, scrambler=other) for one, other in zip(TRANSFORMS, SCRAMBLERS, strict=True))
LAYOUTS = {
    "every lens": Layout(channels=MIXED, filter=defence.Median(), aggregation="learned"),
    "fixed selection": Layout.kda(3, selection=Selection(count=2), aggregation="vote", reject=0.1),
    "fresh selection": Layout.kda(2, filter=defence.LocalMean(), selection=Selection(count=1, fresh=True), noise=0.05),
    "autoencoder": Layout.kda(1, filter=defence.Autoencoder(epochs=1), aggregation="logits"),
    "custom filter": Layout.kda(1, filter=torch.sqrt),
}


@pytest.fixture(scope="module")
def few(sample):
    return replace(sample, train=sample.train[:128], val=sample.val[:32], test=sample.test[:32])


def train(data, layout, **changes):
    settings = {"arch": "tiny", "epochs": 1, "batch_size": 64, "key": KEY, "seed": 0, "device": "cpu"} | changes
    return kf.train(data, "plain", layout=layout, **settings)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_block_trains_has_gradients_and_survives_a_bundle(few, tmp_path, name, device):
    model = train(few, LAYOUTS[name], device=device, joint_epochs=1)
    images = (few.test.images / 255).to(device).requires_grad_()
    for view in model.gradient_paths(None).values():
        (gradient,) = torch.autograd.grad(view.logits(images).log_softmax(1)[:, 0].sum(), images)
        assert gradient.isfinite().all() and gradient.flatten(1).any(1).all()

    kf.save(model, tmp_path / "model")
    loaded = kf.load(tmp_path / "model", KEY, filter=torch.sqrt, device=device)
    answers = []
    for one in (model, loaded):
        with fork_rng(0, images.device), torch.no_grad():
            answers.append(one.respond(images))
    torch.testing.assert_close(*answers)
    assert loaded.layout == model.layout


def test_a_bundle_holds_no_key_mask_or_choice(few, tmp_path):
    layout = LAYOUTS["every lens"].but(selection=Selection(count=3))
    model = train(few, layout)
    kf.save(model, tmp_path / "model")
    content = b"".join(file.read_bytes() for file in (tmp_path / "model").iterdir())
    masks = [buffer for member in model.members for buffer in member.lens.buffers()]
    assert len(masks) == 15
    for secret in (SECRET, SECRET.hex().encode(), *(mask.contiguous().numpy().tobytes() for mask in masks)):
        assert secret not in content
    (weights,) = (tmp_path / "model").glob("*.safetensors")
    assert all("turns" in name for name in safetensors.torch.load_file(weights) if "lens" in name)


def test_a_custom_filter_must_be_given_again(few, tmp_path):
    kf.save(train(few, LAYOUTS["custom filter"]), tmp_path / "model")
    with pytest.raises(kf.KeyfoldError, match="filter="):
        kf.load(tmp_path / "model", KEY)


def test_a_learnable_transform_learns(few):
    model = train(few, Layout(channels=MIXED[-1:]))
    basis = model.members[0].lens.basis
    assert (basis.matrices()[0] - basis.down).abs().max() > 1e-3


def test_rejection_keeps_to_its_rate_on_unseen_images_and_picks_errors(sample):
    data = replace(sample, train=sample.train[:1024], val=sample.train[1024:3024])
    model = train(data, Layout(channels=(Channel(classifiers=2),), reject=0.1))
    images, labels = sample.train[3024:5024]
    decisions, scores = model.predict(images)
    rejected, wrong = decisions == kf.REJECTED, (scores.argmax(1) != labels).float()
    assert float(rejected.float().mean()) == pytest.approx(0.1, abs=0.03)
    assert wrong[rejected].mean() > 1.5 * wrong[~rejected].mean()


@pytest.mark.parametrize("changes", [{"joint_epochs": 2}, {"layout": Layout.kda(2, aggregation="learned")}])
def test_joint_tuning_and_a_learned_rule_lower_the_loss_of_the_aggregate(sample, changes):
    data = replace(sample, train=sample.train[:512])

    def loss(**changes):
        model = train(data, **({"layout": Layout.kda(2), "epochs": 2} | changes))
        return torch.nn.functional.cross_entropy(model.predict(data.train.images).scores, data.train.labels)

    assert loss(**changes) < loss()


def test_the_autoencoder_learns_to_remove_noise(small_data):
    model = train(small_data, Layout(filter=defence.Autoencoder(noise=0.3, epochs=4)), batch_size=32)
    clean = small_data.test.images / 255
    noisy = (clean + 0.25 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
    assert (model.filter(noisy) - clean).square().mean() < 0.6 * (noisy - clean).square().mean()


def test_the_command_reaches_every_block(keyfold, few, monkeypatch):
    monkeypatch.setattr("keyfold.models.training.load_data", lambda *_, **__: few)
    command = "train sample --recipe kda --arch tiny --epochs 1 --filter median --aggregation learned --device cpu"
    command += " --select 2 --fresh --reject 0.1 --noise 0.05 --joint-epochs 1"
    finished = keyfold(
        *command.split(),
        *(f"--transform={name}" for name in ("identity", "dft", "dwt", "projection:keep=0.8", "learnable")),
        *(f"--scramble={name}" for name in ("noise", "sampling", "permutation", "secret-bands", "flips")),
    )
    assert finished.status == 0, finished.err
    expected = LAYOUTS["every lens"].but(selection=Selection(count=2, fresh=True), reject=0.1, noise=0.05)
    assert kf.load("model").layout == expected
