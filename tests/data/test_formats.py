import os
import pickle
import tarfile
from importlib.resources import files

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from data.writers import (
    NAMES,
    cifar_files,
    contents,
    encode,
    expected,
    folders,
    idx,
    idx_files,
    parquet,
    pictures,
    put,
    python2_pickle,
)
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from keyfold.data import Preprocessing, load_data, read_images
from keyfold.support.errors import DataError

NUMBERS = ("0", "1", "2")
X, Y = pictures(30)
PLANES = torch.from_numpy(X).permute(0, 3, 1, 2)


def assert_split_at_24(data, images=X, names=NAMES):
    assert contents(data, "train", "val") == expected(images[:24], Y[:24], names)
    assert contents(data, "test") == expected(images[24:], Y[24:], names)


def test_the_sample_is_fashion_mnist_with_its_licence():
    data = load_data("sample")
    assert (len(data.train) + len(data.val), len(data.test)) == (6000, 1000)
    assert data.test.labels[:5].tolist() == [9, 2, 1, 1, 6]
    assert (data.classes[9], data.preprocessing.shape) == ("Ankle boot", (1, 28, 28))
    assert "Copyright (c) 2017 Zalando" in (files("keyfold.data") / "sample" / "LICENSE").read_text()


def test_class_folders(tmp_path):
    data = load_data(folders(tmp_path, X, Y))
    assert contents(data) == expected(X, Y)
    assert data.classes == NAMES


def test_class_folders_in_splits(tmp_path):
    for name, rows in (("Train", slice(18)), ("valid", slice(18, 24)), ("test", slice(24, None))):
        folders(tmp_path / name, X[rows], Y[rows])
    data = load_data(tmp_path)
    assert_split_at_24(data)
    assert contents(data, "val") == expected(X[18:24], Y[18:24])


def test_a_class_may_be_called_train(tmp_path):
    assert load_data(folders(tmp_path, X, Y, ("bus", "car", "train"))).classes == ("bus", "car", "train")


@pytest.mark.parametrize("packed", [False, True])
def test_idx(tmp_path, packed):
    idx_files(tmp_path, "train", X[:24, ..., 0], Y[:24], packed)
    idx_files(tmp_path, "t10k", X[24:, ..., 0], Y[24:], packed)
    data = load_data(tmp_path)
    assert_split_at_24(data, X[..., 0], NUMBERS)
    assert torch.equal(data.test.images, PLANES[24:, :1])


@pytest.mark.parametrize(
    ("labels", "message"),
    [(idx(Y[:29]), "30 images, but .* 29 labels"), (idx(Y)[:-1], "shorter"), (idx(Y) + b"x", "longer")],
    ids=["count", "short", "long"],
)
def test_idx_files_that_disagree(tmp_path, labels, message):
    put(idx_files(tmp_path, "train", X[..., 0], Y) / "train-labels-idx1-ubyte", labels)
    with pytest.raises(DataError, match=message):
        load_data(tmp_path)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("hundred", [False, True])
@pytest.mark.parametrize("binary", [False, True])
def test_cifar(tmp_path, binary, hundred, packed):
    images, labels = pictures(36, (32, 32, 3))
    source = tmp_path / "cifar-10-batches-py"
    for name, content in cifar_files(images, labels, binary=binary, hundred=hundred).items():
        put(source / name, content)
    if packed:
        with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
            archive.add(source, source.name)
    data = load_data(tmp_path / "cifar.tar.gz" if packed else tmp_path)
    assert contents(data, "train", "val") == expected(images[:30], labels[:30], ("cat", "bird", "dog"))
    assert contents(data, "test") == expected(images[30:], labels[30:], ("cat", "bird", "dog"))


@pytest.mark.filterwarnings("ignore")
def test_the_tests_cifar_pickle_is_one_that_numpy_reads():
    assert (pickle.loads(python2_pickle({"data": X[0, 0]}), encoding="bytes")[b"data"] == X[0, 0]).all()


def test_cifar_with_a_batch_missing(tmp_path):
    for name, content in cifar_files(*pictures(6, (32, 32, 3)), binary=True).items():
        put(tmp_path / name, content)
    (tmp_path / "data_batch_3.bin").unlink()
    with pytest.raises(DataError, match="lacks data_batch_3"):
        load_data(tmp_path)


@pytest.mark.parametrize("name", ["test_batch", "data.npz"])
def test_pickles_run_no_code(tmp_path, name):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    if name == "test_batch":
        put(tmp_path / name, pickle.dumps({"data": Trap()}, 2))
    else:
        np.savez(tmp_path / name, x=np.array([Trap()]), y=[0])
    with pytest.raises(DataError, match="pickle"):
        load_data(tmp_path if name == "test_batch" else tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arrays", "names"),
    [
        ({"x": X, "y": Y}, NUMBERS),
        ({"arr_0": PLANES.numpy(), "arr_1": Y[:, None]}, NUMBERS),
        ({"images": np.asfortranarray(X), "labels": np.eye(3)[Y], "classes": NAMES}, NAMES),
        ({"data": X, "targets": np.array(NAMES)[Y]}, NAMES),
    ],
)
def test_npz(tmp_path, arrays, names):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    assert contents(load_data(tmp_path / "data.npz")) == expected(X, Y, names)


def test_npz_in_splits(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=X[:24], y_train=Y[:24], test_images=X[24:], test_labels=Y[24:])
    assert_split_at_24(load_data(tmp_path / "data.npz"), names=NUMBERS)


def test_npz_with_unknown_arrays_lists_them(tmp_path):
    np.savez(tmp_path / "data.npz", foo=X, bar=Y)
    with pytest.raises(DataError, match="foo, bar"):
        load_data(tmp_path / "data.npz")


def test_parquet(tmp_path):
    put(tmp_path / "data/train-00000-of-00002.parquet", parquet(X[:10], Y[:10], column="img"))
    put(tmp_path / "data/train-00001-of-00002.parquet", parquet(X[10:24], Y[10:24], column="img"))
    put(tmp_path / "data/test-00000-of-00001.parquet", parquet(X[24:], Y[24:], column="img"))
    assert_split_at_24(load_data(tmp_path))


def test_parquet_with_withheld_test_labels_gets_a_split_of_its_own(tmp_path):
    put(tmp_path / "train.parquet", parquet(X[:24], Y[:24]))
    put(tmp_path / "test.parquet", parquet(X[24:], [-1] * 6))
    data = load_data(tmp_path)
    assert contents(data) == expected(X[:24], Y[:24])
    assert len(data.test)


def test_a_bad_image_in_parquet_is_named_by_its_row(tmp_path):
    pq.write_table(pa.table({"image": [encode(X[0]), b"junk"], "label": ["a", "b"]}), tmp_path / "all.parquet")
    with pytest.raises(DataError, match=r"all\.parquet, row 2"):
        load_data(tmp_path / "all.parquet")


@pytest.mark.parametrize(
    "source",
    [
        (X, Y),
        (PLANES, torch.from_numpy(Y)),
        (list(PLANES), Y.tolist()),
        TensorDataset(PLANES, torch.from_numpy(Y)),
        DataLoader(TensorDataset(PLANES, torch.from_numpy(Y)), batch_size=7, shuffle=True),
        [(Image.fromarray(image), label) for image, label in zip(X, Y, strict=True)],
        [{"image": image, "label": label} for image, label in zip(X, Y, strict=True)],
    ],
    ids=["arrays", "tensors", "lists", "dataset", "loader", "pillow", "dicts"],
)
def test_python_objects(source):
    state = torch.get_rng_state()
    data = load_data(source)
    assert contents(data) == expected(X, Y, NUMBERS)
    assert data.train.fingerprint == load_data(source).train.fingerprint
    assert torch.equal(torch.get_rng_state(), state)


def test_a_dataset_gives_its_class_names():
    dataset = TensorDataset(PLANES, torch.from_numpy(Y))
    dataset.classes = list(NAMES)
    assert load_data(DataLoader(dataset, batch_size=8)).classes == NAMES


def test_floats_stay_floats_and_split_as_their_bytes_do():
    floats, integers = load_data((PLANES / 255, Y)), load_data((X, Y))
    assert torch.equal(floats.test.images, integers.test.images / 255)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((PLANES.float(), Y), "normalisation"),
        ((X, Y[:5]), "30 class indices"),
        ((X, Y - 1), "out of range"),
        ((X, Y + 0.5), "integers"),
        (PLANES, "need labels"),
        ([], "no images"),
        (7, "not int"),
        ("no such folder", "does not exist"),
    ],
)
def test_wrong_sources(source, message):
    with pytest.raises(DataError, match=message):
        load_data(source)


@pytest.mark.parametrize(
    "name",
    ["data.npz", "data.csv", "data.parquet", "cifar.tar.gz", "test_batch", "test_batch.bin", "cat/photo.jpg", "idx"],
)
def test_an_error_page_under_a_data_files_name(tmp_path, cache, name):
    if name == "idx":
        idx_files(tmp_path, "train", X[..., 0], Y, packed=True)
        name = "train-images-idx3-ubyte.gz"
    path = put(tmp_path / name, "<!DOCTYPE html>\n<html><body>403 Forbidden, sorry</body></html>\n")
    with pytest.raises(DataError, match="web page") as caught:
        load_data(path if name.startswith(("data", "cifar")) else tmp_path)
    assert str(path) in str(caught.value)
    assert not [entry for entry in cache.rglob("*") if entry.is_file()]


def test_unlabelled_files_and_folders_keep_their_order(tmp_path):
    paths = [put(tmp_path / name, encode(X[row])) for row, name in enumerate(["z.png", "in/a/1.png", "in/b.png"])]
    for preprocessing in (Preprocessing(channels=3, height=6, width=5), None):
        found, images = read_images([paths[0], tmp_path / "in"], preprocessing)
        assert found == paths
        assert torch.equal(images, PLANES[:3])
