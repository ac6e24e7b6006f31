import shutil

import pytest
from rigs.faults import write_data
from rigs.models import KEY


@pytest.fixture(scope="package")
def start_folder(tmp_path_factory):
    """A folder with `data.npz` and `model.key`."""
    folder = tmp_path_factory.mktemp("start")
    write_data(folder / "data.npz")
    KEY.save(folder / "model.key")
    return folder


@pytest.fixture
def folder(start_folder, tmp_path):
    return shutil.copytree(start_folder, tmp_path / "work")
