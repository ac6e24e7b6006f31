import functools
import os
from dataclasses import dataclass, replace

import pytest
import torch

import keyfold as kf
from keyfold.cli.app import main

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEYFOLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def sample():
    return kf.load_data("sample")


@pytest.fixture(scope="session")
def small_data(sample):
    return replace(sample, train=sample.train[:1536], val=sample.val[:128], test=sample.test[:200])


@pytest.fixture(scope="session")
def trained(small_data):
    """A tiny model of the named recipe, trained once for all tests. Do not change it."""

    @functools.cache
    def model(recipe, **changes):
        settings = {"arch": "tiny", "epochs": 3, "threat": "linf:0.1", "key": kf.Key(bytes(range(32)))} | changes
        made = kf.train(small_data, recipe, seed=1, device="cpu", **settings)
        made.seeded = False
        return made

    return model


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def keyfold(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return Finished(exit.value.code or 0, *capsys.readouterr())

    return run
