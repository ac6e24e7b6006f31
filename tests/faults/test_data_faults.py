"""Data that was misread, or split so that a figure came out too high."""

import io
import json

import numpy as np
import pytest
import torch
from data.hub_server import mock_hub
from data.writers import NAMES, contents, encode, expected, folders, parquet, pictures, put
from PIL import Image, ImageDraw, ImageEnhance

import keyfold as kf
from keyfold.support.errors import DataError, KeyfoldError
from keyfold.support.progress import show_progress

X, Y = pictures(60)


def scenes(count, seed=0):
    """Return distinct smooth colour images of 32×32 pixels, and labels that cycle through three classes."""
    coarse, labels = pictures(count, (6, 6, 3), seed)
    return np.stack([np.array(Image.fromarray(image).resize((32, 32))) for image in coarse]), labels


EDITS = {
    "a grey level": lambda image: image.point(lambda level: min(level + 1, 255)),
    "jpeg": lambda image: Image.open(io.BytesIO(encode(image, "JPEG", quality=70))),
    "resized": lambda image: image.resize((24, 24)).resize(image.size),
    "relit": lambda image: ImageEnhance.Brightness(image).enhance(0.92),
}


def edited(images, edit):
    return np.stack([np.array(EDITS[edit](Image.fromarray(image))) for image in images])


def as_in_a_bundle(data):
    trained_on = torch.cat([data.train.hashes, data.val.hashes])
    return {"preprocessing": data.preprocessing, "classes": data.classes, "trained_on": trained_on}


def channels_first(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2)


@pytest.mark.parametrize("kind", ["parquet", "npz"])
def test_every_prefix_of_a_sorted_test_split_is_in_proportion(tmp_path, kind):
    images, labels = pictures(200, seed=1)[0], np.repeat([0, 1, 2], [100, 60, 40])
    if kind == "parquet":
        source = put(tmp_path / "test.parquet", parquet(images, labels)).parent
    else:
        np.savez(source := tmp_path / "data.npz", x_train=X, y_train=Y, x_test=images, y_test=labels)
    test = kf.load_test(source).test
    counts = torch.nn.functional.one_hot(test.labels).cumsum(0)
    assert (counts - torch.arange(1, 201)[:, None] * torch.tensor([0.5, 0.3, 0.2])).abs().max() < 1.5
    rows = [int(name.rpartition("[")[2][:-1]) for name in test.sources]
    assert torch.equal(test.images, channels_first(images[rows]))


def test_a_mixed_test_split_and_the_callers_tensors_keep_their_order(tmp_path):
    labels = np.random.default_rng(0).permutation(Y)
    put(tmp_path / "test.parquet", parquet(X, labels))
    assert torch.equal(kf.load_test(tmp_path).test.images, channels_first(X))
    assert torch.equal(kf.load_test((X, np.sort(Y))).test.images, channels_first(X))


def frames(root):
    images, labels = scenes(45)
    folders(root, images, labels, prefix="first ")
    for edit in EDITS:
        folders(root, edited(images, edit), labels, prefix=f"{edit} ")
    return root


def test_near_copies_stay_on_one_side_in_any_order():
    images, labels = scenes(45)
    images, labels = np.concatenate([images, *(edited(images, edit) for edit in EDITS)]), np.tile(labels, 5)
    scene = {image.numpy().tobytes(): row % 45 for row, image in enumerate(channels_first(images))}
    data = kf.load_data((images, labels))
    sides = [{scene[pixels] for pixels, _ in contents(data, split)} for split in ("train", "val", "test")]
    assert [len(side) for side in sides] == [32, 4, 9]
    assert kf.load_data((images[::-1], labels[::-1])).test.fingerprint == data.test.fingerprint


def test_an_audit_gets_the_held_out_images_and_no_new_copy_of_a_training_image(tmp_path):
    first = kf.load_data(frames(tmp_path))
    images, labels = first.train[:6]
    folders(tmp_path, edited(images.permute(0, 2, 3, 1).numpy() ^ 1, "jpeg"), labels, prefix="later ")
    later = kf.load_data(tmp_path, **as_in_a_bundle(first))
    assert later.test.fingerprint == first.test.fingerprint
    assert "Left 6 images" in later.findings["left_out"]
    loaded = kf.load_data(kf.load_test(tmp_path), **as_in_a_bundle(first))
    assert contents(loaded, "test") == contents(first, "test")


@pytest.mark.parametrize("load", [kf.load_data, kf.load_test])
@pytest.mark.parametrize("edit", EDITS)
def test_near_copies_in_a_given_test_split_are_left_out_and_counted(tmp_path, load, edit):
    images, labels = scenes(36)
    folders(tmp_path / "train", images[:24], labels[:24])
    folders(tmp_path / "test", images[24:], labels[24:])
    folders(tmp_path / "test", edited(images[:9], edit), labels[:9], prefix="copy ")
    data = load(tmp_path)
    assert contents(data, "test") == expected(images[24:], labels[24:])
    assert "Left 9 images" in kf.load_data(data).findings["left_out"]


@pytest.mark.parametrize(("drawn", "noise"), [(False, 2), (False, 20), (True, 2), (True, 10)])
def test_noisy_shapes_and_flat_colours_are_split_as_distinct_images(drawn, noise):
    plain = [Image.new("RGB", (16, 16), (60 + 50 * label, 90, 90)) for label in range(3)]
    for label, image in enumerate(plain if drawn else ()):
        ImageDraw.Draw(image).rectangle((2, 2, 6 + 3 * label, 9), fill="white")
    labels = np.arange(150) % 3
    images = np.stack(plain)[labels] + np.random.default_rng(0).normal(0, noise, (150, 16, 16, 3))
    data = kf.load_data((images.clip(0, 255).astype(np.uint8), labels))
    assert (len(data.train), len(data.val), len(data.test)) == (108, 12, 30)


def test_the_sample_keeps_all_its_test_images(sample):
    assert (len(sample.train) + len(sample.val), len(sample.test)) == (6000, 1000)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Train Data", "Test Data"),
        ("TrainImages", "testset"),
        ("pets_train2019", "pets_test2019"),
        ("pets/train/images", "pets/eval/images"),
    ],
)
def test_split_folders_by_other_names(tmp_path, train, test):
    folders(tmp_path / train, X[:45], Y[:45])
    folders(tmp_path / test, X[45:], Y[45:])
    if train.startswith("seg"):
        put(tmp_path / "seg_pred/seg_pred/1.png", encode(X[0]))
    data = kf.load_data(tmp_path)
    assert data.classes == NAMES
    assert contents(data, "test") == expected(X[45:], Y[45:])


@pytest.mark.parametrize("names", [("bullet_train", "test_tube", "train"), ("bus", "data", "train")])
def test_classes_that_sound_like_splits_stay_classes(tmp_path, names):
    assert kf.load_data(folders(tmp_path, X, Y, names)).classes == names


def test_a_table_beside_folders_of_images_gives_the_classes(tmp_path):
    folders(tmp_path, X[:45], Y[:45] * 0, ["train_images"])
    folders(tmp_path, X[45:], Y[45:] * 0, ["test_images"])
    with pytest.raises(DataError, match="no class folder"):
        kf.load_data(tmp_path)
    put(tmp_path / "train.csv", "image_id,label\n" + "".join(f"{row}.png,{NAMES[Y[row]]}\n" for row in range(45)))
    put(tmp_path / "sample_submission.csv", "image_id,label\n0.png,cat\n")
    assert contents(kf.load_data(tmp_path)) == expected(X[:45], Y[:45])
    put(tmp_path / "test.csv", "image_id,label\n" + "".join(f"{row}.png,{NAMES[Y[row]]}\n" for row in range(15)))
    assert contents(kf.load_data(tmp_path), "test") == expected(X[45:], Y[45:])


def test_an_image_in_two_class_folders_is_an_error_that_names_both(tmp_path):
    put(folders(tmp_path, X, Y) / "dog/again.bmp", encode(X[0], "BMP"))
    with pytest.raises(DataError, match=r"cat.0\.png and .*dog.again\.bmp"):
        kf.load_data(tmp_path)


def test_a_rare_image_in_two_class_folders_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("keyfold.data.load._RARE", 1 / len(X))
    put(folders(tmp_path, X, Y) / "dog/again.bmp", encode(X[0], "BMP"))
    data = kf.load_test(tmp_path)
    assert len(data.test) == len(X) - 1 and "two_classes" in data.findings
    assert not [name for name in data.test.sources if name.endswith("again.bmp")]


def test_images_that_differ_only_outside_the_crop_are_no_error(tmp_path):
    images = np.repeat(pictures(1, (8, 24, 3))[0], 2, 0)
    images[1, :, 0] = 0
    assert len(kf.load_test(folders(tmp_path, images, [0, 1]), size=8).test) == 2


@pytest.mark.parametrize("values", [(1001, 90210), (10, 20), (1, 2)])
def test_the_numbers_in_an_archive_name_its_classes(tmp_path, values):
    np.savez(path := tmp_path / "data.npz", x=X, y=np.array(values)[Y % 2])
    data = kf.load_data(path)
    assert data.classes == tuple(map(str, values))
    assert contents(data) == expected(X, Y % 2, data.classes)
    assert kf.load_data(path, **as_in_a_bundle(data)).test.fingerprint == data.test.fingerprint


@pytest.mark.parametrize(("values", "labels"), [((3, 980), [3, 980]), ((1001, 902100), [0, 1])])
def test_numbers_are_a_foreign_models_indices_where_they_can_be(tmp_path, values, labels):
    np.savez(path := tmp_path / "data.npz", x=X, y=np.array(values)[Y % 2])
    data = kf.load_test(path)
    assert data.test.labels.unique().tolist() == labels
    assert [data.classes[label] for label in labels] == list(map(str, values))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("KEYFOLD_CACHE", str(tmp_path / "cache"))
    with mock_hub(monkeypatch, tmp_path) as server:
        yield server


def shards(train, test, *others):
    return {train: parquet(X[:30], Y[:30]), test: parquet(X[30:45], Y[30:45])} | dict.fromkeys(
        others, parquet(X[45:], Y[45:])
    )


def sharded(*names):
    return [f"{name}-00000-of-00001.parquet" for name in names]


CARD = {
    "configs": [
        {"config_name": "small", "data_files": "c/*"},
        {
            "config_name": "full",
            "default": True,
            "data_files": [{"split": "train", "path": "a/**"}, {"split": "test", "path": ["b/*.parquet"]}],
        },
    ]
}
LAYOUTS = {
    "other test splits": (sharded("data/train", "data/test", "data/test_corrupted", "data/ood_test"), None),
    "a shard of eval": (sharded("data/train", "data/eval"), None),
    "eval in a name": (["train.parquet", "eval.parquet"], None),
    "folders before names": (["train/test_tubes.parquet", "test/trains.parquet"], None),
    "a card": (["a/x/1.parquet", "b/2.parquet", "b/old/3.parquet", "c/test.parquet"], CARD),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_on_the_hub(hub, layout):
    files, hub.cards["owner/name"] = LAYOUTS[layout]
    hub.repositories["owner/name", None] = shards(*files)
    for hub.down in (False, True):
        data = kf.load_data("hf:owner/name")
        assert contents(data, "train", "val") == expected(X[:30], Y[:30])
        assert contents(data, "test") == expected(X[30:45], Y[30:45])
    assert hub.downloads == 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_datasets_library_reads_those_splits_alike(tmp_path, monkeypatch, layout):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    files, card = LAYOUTS[layout]
    for file, content in shards(*files).items():
        put(tmp_path / "set" / file, content)
    put(tmp_path / "set/README.md", f"---\n{json.dumps(card)}\n---\n" if card else "")
    found = datasets.load_dataset_builder(str(tmp_path / "set"), cache_dir=str(tmp_path)).config.data_files
    assert list(found["train"]) == [str(tmp_path / "set" / files[0])]
    assert list(found.get("test") or found["eval"]) == [str(tmp_path / "set" / files[1])]


@pytest.mark.parametrize("name", ["hf:owner/name", "hf:owner/name/default"])
def test_the_default_configuration_of_a_conversion_with_a_partial_split(hub, name):
    hub.repositories["owner/name", None] = {"train/metadata.parquet": b"", "train/1.png": b""}
    files = ("default/train", "default/partial-test", "default/test_corrupted", "other/test")
    hub.repositories["owner/name", "refs/convert/parquet"] = shards(*(f"{file}/0000.parquet" for file in files))
    data = kf.load_data(name)
    assert contents(data, "test") == expected(X[30:45], Y[30:45])
    assert "test split" in data.findings["partial_split"]


def test_a_configuration_without_a_name_is_called_default(hub):
    hub.repositories["owner/name", None] = shards(*sharded("data/train", "data/test"))
    assert contents(kf.load_data("hf:owner/name/default"), "test") == expected(X[30:45], Y[30:45])


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_the_hubs_imagenet_names_match_a_models(hub, library):
    names = ["tench, Tinca tinca", "crane", "crane", "maillot", "maillot, tank suit", "cardigan"]
    names += ["Cardigan, Cardigan Welsh corgi", *(f"thing {number}, object" for number in range(53))]
    classes = [f"{name}, n{number:08}" for number, name in enumerate(names)] if library == "timm" else list(names)
    names[2] = "crane2"
    labels = np.arange(60)
    hub.repositories["owner/name", None] = {"test.parquet": parquet(X, labels, names)}
    assert torch.equal(kf.load_test("hf:owner/name", classes=classes).test.labels, torch.from_numpy(labels))


def test_classes_are_matched_before_the_download(hub):
    label = {"name": "label", "dtype": {"class_label": {"names": {str(i): name for i, name in enumerate(NAMES)}}}}
    hub.cards["owner/name"] = {"dataset_info": {"features": [{"name": "image", "dtype": "image"}, label]}}
    hub.repositories["owner/name", None] = {"test.parquet": parquet(X, Y)}
    with pytest.raises(DataError, match="no class 'dog'"):
        kf.load_test("hf:owner/name", classes=NAMES[:2])
    assert hub.downloads == 0
    assert contents(kf.load_test("hf:owner/name", classes=NAMES[::-1])) == expected(X, Y)


def test_a_gated_data_set_names_its_terms(hub):
    hub.repositories["owner/name", None], hub.gated = {"test.parquet": parquet(X, Y)}, True
    with pytest.raises(DataError, match=r"accept its terms at http.*/datasets/owner/name"):
        kf.load_test("hf:owner/name")


def test_train_shows_the_classes_and_counts_before_decoding(keyfold, tmp_path):
    put(folders(tmp_path / "photos", X, Y) / "cat/broken.png", b"")
    run = keyfold("train", "photos", "--arch", "tiny", "--epochs", 1, "--out", "model")
    assert run.status != 0
    assert run.err.index("cat (21), crème brûlée (20), dog (20)") < run.err.index("broken.png")


def test_a_thousand_classes_and_a_held_out_test_split_take_a_few_lines(capsys):
    with show_progress():
        data = kf.load_data((pictures(5000)[0], np.arange(5000) % 1000))
    printed = capsys.readouterr().err
    assert "1,000 classes" in printed
    assert len(printed) < 600
    assert "1,000 of its training images" in data.findings["no_test_split"]
    assert data.findings["no_test_split"] in printed


def test_thousands_of_missing_files_are_counted(tmp_path):
    table = put(tmp_path / "labels.csv", "path,label\n" + "".join(f"{row}.png,{row % 2}\n" for row in range(5000)))
    with pytest.raises(DataError, match=r"5,000 .*\b0\.png") as error:
        kf.load_data(table)
    assert len(str(error.value)) < 1500


def test_a_size_of_one_pixel_is_refused_by_name(tmp_path):
    with pytest.raises(KeyfoldError, match=r"size must be .* not 1"):
        kf.load_data(folders(tmp_path, X, Y), size=1)


def test_deep_images_from_python_and_loaded_data_keep_their_scale(tmp_path):
    deep = pictures(30, (6, 5))[0].astype(np.uint16) * 16
    data = kf.load_test(folders(tmp_path, deep, Y[:30]))
    in_memory = kf.load_test((list(map(Image.fromarray, deep)), np.array(NAMES)[Y[:30]]))
    assert contents(in_memory) == contents(data)
    assert data.test.images.max() > 250
    eight_bit = kf.load_data(folders(tmp_path / "other", pictures(30, (6, 5), seed=1)[0], Y[:30]))
    assert contents(kf.load_data(data, **as_in_a_bundle(eight_bit))) == contents(data)
