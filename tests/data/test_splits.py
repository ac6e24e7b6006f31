from pathlib import Path

import numpy as np
import pytest
import torch
from data.writers import NAMES, contents, encode, expected, folders, pictures, put

from keyfold.data import Preprocessing, Split, load_data, load_test
from keyfold.support.errors import DataError

X, Y = pictures(45)


def as_in_a_bundle(data):
    trained_on = torch.cat([data.train.hashes, data.val.hashes])
    return {"preprocessing": data.preprocessing, "classes": data.classes, "trained_on": trained_on}


def test_the_split_is_stratified_and_ignores_the_order():
    images, _ = pictures(1110)
    labels = np.repeat([0, 1, 2], [1000, 100, 10])
    data = load_data((images, labels))
    assert data.test.labels.bincount().tolist() == [200, 20, 2]
    assert data.val.labels.bincount().tolist() == [80, 8, 1]
    assert data.test.labels[:22].bincount()[:2].tolist() == [20, 2]
    assert load_data((images[::-1], labels[::-1])).test.fingerprint == data.test.fingerprint


def test_copies_of_an_image_stay_on_one_side():
    data = load_data((np.concatenate([X, X]), np.concatenate([Y, Y])))
    train, val, test = (set(contents(data, split)) for split in ("train", "val", "test"))
    assert len(train) + len(val) + len(test) == len(train | val | test) == len(X)


def test_a_published_test_set_stays_whole_and_out_of_training(tmp_path):
    folders(tmp_path / "train", X[:33], Y[:33])
    folders(tmp_path / "test", X[30:], Y[30:])
    data = load_data(tmp_path)
    assert contents(data, "test") == expected(X[30:], Y[30:])
    assert contents(data, "train", "val") == expected(X[:30], Y[:30])


@pytest.mark.parametrize("load", [load_data, load_test])
@pytest.mark.parametrize("layout", ["flat", "train and val"])
def test_an_audit_never_scores_training_images_after_files_change(tmp_path, load, layout):
    root = tmp_path if layout == "flat" else tmp_path / "train"
    folders(root, X[:24], Y[:24])
    folders(root if layout == "flat" else tmp_path / "val", X[24:30], Y[24:30], prefix="v")
    first = load_data(tmp_path, size=4)
    for number, path in enumerate(sorted(tmp_path.rglob("*.png"), reverse=True)):
        path.rename(path.with_name(f"renamed {number}.png"))
    folders(root, X[30:], Y[30:], prefix="new")
    folders(root, X[:6], Y[:6], prefix="copy")
    later = load(tmp_path, **as_in_a_bundle(first))
    added = load_data((X[30:], np.array(NAMES)[Y[30:]]), size=4)
    assert set(contents(later, "test")) == set(contents(first, "test") + contents(added))
    assert set(contents(later, "train", "val")) == set(contents(first, "train", "val"))


def test_training_images_moved_into_a_test_folder_are_left_out(tmp_path):
    first = load_data((X[:30], np.array(NAMES)[Y[:30]]))
    folders(tmp_path / "test", X, Y)
    unseen = sorted(contents(first, "test") + expected(X[30:], Y[30:]))
    assert contents(load_test(tmp_path, **as_in_a_bundle(first)), "test") == unseen
    assert contents(load_test(load_test(tmp_path), **as_in_a_bundle(first)), "test") == unseen


def test_images_that_were_resized_in_another_way_are_refused(tmp_path):
    cropped = Preprocessing(channels=3, height=4, width=4, crop_fraction=0.8)
    first = load_data(folders(tmp_path, X, Y), preprocessing=cropped)
    assert load_data(first, **as_in_a_bundle(first)).test.fingerprint == first.test.fingerprint
    with pytest.raises(DataError, match="cannot be recognised"):
        load_data(load_data(tmp_path, size=4), **as_in_a_bundle(first))


def test_a_foreign_model_is_tested_on_everything_or_on_the_validation_split(tmp_path):
    folders(tmp_path / "train", X[:30], Y[:30])
    assert contents(load_test(tmp_path / "train"), "test") == expected(X[:30], Y[:30])
    folders(tmp_path / "val", X[30:], Y[30:])
    assert contents(load_test(tmp_path), "test") == expected(X[30:], Y[30:])


def test_a_validation_folder_is_the_test_set_unless_the_model_has_seen_it(tmp_path):
    folders(tmp_path / "train", X[:30], Y[:30])
    folders(tmp_path / "val", X[30:], Y[30:])
    data = load_data(tmp_path)
    assert contents(data, "test") == expected(X[30:], Y[30:]) and len(data.val)
    assert contents(load_data(tmp_path, **as_in_a_bundle(data)), "test") == contents(data, "test")
    validated_on_it = as_in_a_bundle(data) | {"trained_on": torch.cat([data.train.hashes, data.test.hashes])}
    assert contents(load_data(tmp_path, **validated_on_it), "test") == contents(data, "val")


def test_every_size_gets_the_same_split(tmp_path):
    folders(tmp_path, X, Y)
    own, *others = (load_data(tmp_path, size=size) for size in (None, 7, 40))
    assert all((one.test.sources, one.val.sources) == (own.test.sources, own.val.sources) for one in others)


def test_tensors_keep_their_order_in_an_audit():
    assert torch.equal(load_test((X, Y)).test.images, torch.from_numpy(X).permute(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("folder", "classes", "label"),
    [
        ("dog", ["zebra", "dog", "cat"], 1),
        ("ankle_boot", ["Bag", "Coat", "Ankle boot"], 2),
        ("tabby cat", ["tench, Tinca tinca", "tabby, tabby cat"], 1),
        ("2", ["cat", "dog", "eel"], 2),
        ("2", None, 2),
        ("2", ["1", "2", "3"], 1),
    ],
)
def test_a_test_folder_that_lacks_classes_does_not_shift_the_labels(tmp_path, folder, classes, label):
    put(tmp_path / folder / "a.png", encode(X[0]))
    assert load_test(tmp_path, classes=classes).test.labels.tolist() == [label]


def test_all_of_imagenets_folders_match_by_their_order():
    images, _ = pictures(1000)
    synsets = [f"n{number:08}" for number in range(1000, 0, -1)]
    data = load_test((images, synsets), classes=[f"thing {number}" for number in range(1000)])
    assert data.test.labels.tolist() == list(range(999, -1, -1))


@pytest.mark.parametrize(
    ("classes", "message"), [(["cat", "dog"], "no class 'crane'"), (["crane, bird", "crane, machine"], "several")]
)
def test_a_class_that_the_model_lacks_or_has_twice(tmp_path, classes, message):
    put(tmp_path / "crane/a.png", encode(X[0]))
    with pytest.raises(DataError, match=message):
        load_test(tmp_path, classes=classes)


def test_rows_remember_their_files(tmp_path):
    train = load_data(folders(tmp_path, X, Y)).train
    for part in (train, train[3:9], train[torch.tensor([7, 2])], train[train.labels == 1]):
        assert [X[int(Path(file).stem)].tobytes() for file in part.sources] == [
            image.permute(1, 2, 0).numpy().tobytes() for image in part.images
        ]
    assert load_test((X, Y)).test.sources is None


def test_a_sample_holds_each_class_in_proportion():
    rows, labels = torch.arange(1000), torch.tensor([0] * 600 + [1] * 300 + [2] * 100)
    chosen = Split(rows, labels).sample(50)
    assert chosen.labels.bincount().tolist() == [30, 15, 5]
    assert chosen.images.diff().min() > 0
    mixed = Split(rows, labels[np.random.default_rng(0).permutation(1000)])
    assert mixed.sample(50).images.tolist() == list(range(50))
    assert len(mixed.sample(None)) == len(mixed.sample(5000)) == 1000
