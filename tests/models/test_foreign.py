import json
import os
import pickle
import runpy
import sys

import pytest
import safetensors.torch
import torch

import keyfold as kf
from keyfold.models.architecture import open_architecture
from keyfold.models.opening import open_model
from keyfold.support.errors import ModelError, SettingError

SOURCE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.head = nn.Linear(width, 5)
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.hidden = nn.Linear(4, width)

    def forward(self, images):
        return self.head(self.hidden(self.body(images)).tanh())

def counted(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, num_classes))

def shaped(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0] * shape[1] * shape[2], classes))

def convolutional():
    return nn.Sequential(nn.Conv2d(3, 7, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())

def headless():
    return nn.Flatten()

def broken():
    return 1 / 0

def text():
    return "a network"

instance = Net()
"""
X = torch.rand(24, 3, 8, 8, generator=torch.Generator().manual_seed(0))
Y = torch.arange(24) % 3
MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.1)
STANDARDISED = (X - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


@pytest.fixture(autouse=True)
def code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_nets.py").write_text(SOURCE)
    yield runpy.run_path("my_nets.py")
    sys.modules.pop("my_nets", None)


@pytest.fixture
def net(code):
    trained = code["Net"]()
    trained(X)  # moves the batch norm's statistics
    torch.save(trained.state_dict(), "net.pt")
    return trained.eval()


@pytest.mark.parametrize("spec", ["my_nets.py:Net", "my_nets:Net"])
@pytest.mark.parametrize("form", ["net.pt", "net.safetensors", "parallel.pth", "lightning.ckpt"])
def test_a_factory_with_weights_is_the_users_network(net, spec, form):
    safetensors.torch.save_file(net.state_dict(), "net.safetensors")
    torch.save({"model": net.state_dict(prefix="module._orig_mod."), "epoch": 3}, "parallel.pth")
    torch.save({"state_dict": net.state_dict(prefix="model.")}, "lightning.ckpt")
    state = torch.get_rng_state()
    assert torch.equal(open_model(spec, weights=form, device="cpu").model(X), net(X))
    assert torch.equal(torch.get_rng_state(), state)


def test_mean_and_std_go_inside(net):
    opened = open_model("my_nets.py:Net", weights="net.pt", mean=MEAN, std=STD, device="cpu")
    torch.testing.assert_close(opened.model(X), net(STANDARDISED))


def test_the_weights_settle_the_number_of_classes(code):
    torch.save((net := code["counted"](9)).state_dict(), "nine.pt")
    assert torch.equal(open_model("my_nets.py:counted", weights="nine.pt", device="cpu").model(X), net(X))


def test_weights_that_do_not_fit_are_never_loaded_in_part(net, code):
    torch.save(code["Net"](width=6).state_dict(), "wide.pt")
    torch.save({name: value for name, value in net.state_dict().items() if name != "hidden.bias"}, "part.pt")
    torch.save(net.state_dict() | {"extra.weight": X}, "more.pt")
    for file, message in [("wide.pt", "5×6 in the file"), ("part.pt", "lacks hidden.bias"), ("more.pt", "no extra")]:
        with pytest.raises(ModelError, match=message):
            open_model("my_nets.py:Net", weights=file)


def test_pickled_objects_are_refused_unrun(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Trap()}, "trap.pt")
    with pytest.raises(ModelError, match="never loaded") as caught:
        open_model("my_nets.py:Net", weights="trap.pt")
    assert not (tmp_path / "ran").exists()
    assert "weights_only" not in str(caught.value)


@pytest.mark.parametrize("name", ["page.pt", "page.safetensors"])
def test_an_error_page_under_the_weights_name(tmp_path, name):
    (tmp_path / name).write_text("<!DOCTYPE html><html>Not found</html>")
    with pytest.raises(ModelError, match=f"{name}.*web page"):
        open_model("my_nets.py:Net", weights=name)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("nowhere", {}, "does not exist"),
        ("", {}, "does not exist"),
        ("net.pt", {}, "weights alone"),
        ("my_nets.py", {}, "not a model"),
        ("gone.py:Net", {}, "gone.py does not exist"),
        ("no_such_package.nets:Net", {}, "cannot import"),
        ("script.py:Net", {}, "exits when imported"),
        ("my_nets.py:Nett", {}, "no 'Nett'"),
        ("my_nets.py:instance", {}, "function or class"),
        ("my_nets.py:broken", {}, "ZeroDivisionError"),
        ("my_nets.py:text", {}, "not str"),
        ("my_nets.py:shaped", {}, "needs a value for 'shape'"),
        ("my_nets.py:Net", {"weights": "gone.pt"}, "do not exist"),
        ("my_nets.py:Net", {"key": "secret.key"}, "no --key"),
        ("my_nets.py:Net", {"mean": [124, 116, 104]}, "divide mean and std by 255"),
        ("my_nets.py:Net", {"std": [0]}, "above 0"),
        ("my_nets.py:Net", {"mean": [0.5, 0.5], "std": STD}, "not 2 and 3"),
        (".", {"mean": MEAN}, "no --mean"),
    ],
)
def test_mistakes_are_named(tmp_path, spec, options, message):
    (tmp_path / "script.py").write_text("raise SystemExit(2)")
    with pytest.raises((ModelError, SettingError), match=message):
        open_model(spec, **options)


def test_an_architecture_keeps_the_body_and_gets_a_new_head(net):
    arch, preprocessing = open_architecture("my_nets.py:Net", weights="net.pt")
    arch = pickle.loads(pickle.dumps(arch))
    assert (str(arch), preprocessing) == ("my_nets.py:Net", None)
    first, second = arch((3, 8, 8), 3), arch((3, 8, 8), 3)
    assert first.training
    assert not torch.equal(first.head.weight, second.head.weight)
    kept = {name: value for name, value in net.state_dict().items() if not name.startswith("head")}
    assert all(torch.equal(first.state_dict()[name], value) for name, value in kept.items())
    assert first(X).shape == (24, 3)
    assert torch.equal(arch((3, 8, 8), 5).eval()(X), net(X))


@pytest.mark.parametrize("name", ["counted", "shaped", "convolutional"])
def test_each_kind_of_factory_gives_the_classes_asked_for(name):
    assert open_architecture(f"my_nets.py:{name}")[0]((3, 8, 8), 4)(X).shape == (24, 4)


@pytest.mark.parametrize(
    ("name", "message"), [("headless", "write a factory"), ("counted", "fails on images of 1×9×9")]
)
def test_an_architecture_that_cannot_fit_the_data(name, message):
    with pytest.raises(ModelError, match=message):
        open_architecture(f"my_nets.py:{name}")[0]((1, 9, 9), 4)


def train_and_save(arch):
    coloured = X * torch.eye(3)[Y][:, :, None, None]
    model = kf.train((coloured, Y), "plain", arch=arch, epochs=30, learning_rate=0.1, seed=0, device="cpu")
    kf.save(model, "model")
    return model


def test_a_bundle_brings_back_its_mean_and_std_and_its_look_alikes_start_alike(net):
    model = train_and_save(open_architecture("my_nets.py:Net", weights="net.pt", mean=MEAN, std=STD)[0])
    opened = open_model("model", arch="my_nets.py:Net", weights="net.pt", device="cpu")
    torch.testing.assert_close(opened.model(X), model(X))
    torch.testing.assert_close(opened.model.architecture.source((3, 8, 8), 5).eval()(X), net(STANDARDISED))


@pytest.mark.parametrize("name", ["Net", "shaped", "convolutional"])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_factory_and_its_name_open_each_others_bundles(code, by_name, name):
    model = train_and_save(open_architecture(f"my_nets.py:{name}")[0] if by_name else code[name])
    torch.testing.assert_close(open_model("model", arch=f"my_nets.py:{name}", device="cpu").model(X), model(X))
    torch.testing.assert_close(kf.load("model", arch=code[name])(X), model(X))


def test_a_bundle_never_runs_the_code_that_it_names(tmp_path):
    train_and_save(open_architecture("my_nets.py:Net")[0])
    assert json.loads((tmp_path / "model/manifest.json").read_text())["recipe"]["arch"] == "my_nets.py:Net"
    (tmp_path / "my_nets.py").write_text("open('ran', 'w').close()")
    with pytest.raises(ModelError, match=r"add --arch my_nets\.py:Net"):
        open_model("model")
    assert not (tmp_path / "ran").exists()
