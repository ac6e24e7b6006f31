import errno
import json
import os
import threading

import pytest
import safetensors.torch
import torch
from rigs.hostile import fields_of, forge, weights_of
from rigs.models import KEY, linear, noise, untrained

import keyfold as kf
from keyfold.defence import Channel, Layout, scramblers, transforms
from keyfold.models import resumable
from keyfold.models.bundle import BundleFolder
from keyfold.support.checkpoints import Checkpoints
from keyfold.support.errors import BundleError, OutputError, SecretError
from keyfold.training.planning import plan_training

IMAGES = noise(8)
PAGE = b"<!DOCTYPE html><html><body>Sign in to download</body></html>"


@pytest.fixture
def bundle(tmp_path):
    kf.save(untrained(), tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def plan():
    return plan_training((noise(40), torch.arange(40) % 2), "kda", arch="tiny", epochs=1, channels=1)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_bundle_gives_back_the_same_model_and_leaves_the_global_generator(bundle):
    state = torch.get_rng_state()
    model = kf.load(bundle, KEY)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model(IMAGES), untrained()(IMAGES))
    assert (model.classes, model.recipe, model.training) == (untrained().classes, untrained().recipe, False)


def test_a_model_that_was_cast_can_still_be_loaded(tmp_path):
    kf.save(untrained().double(), tmp_path / "model")
    assert torch.equal(kf.load(tmp_path / "model", KEY)(IMAGES), untrained()(IMAGES))


def test_own_code_is_asked_for_again(tmp_path):
    model = untrained(Layout.kda(1, filter=torch.sqrt), linear)
    kf.save(model, tmp_path / "model")
    for given, missing in (({"arch": linear}, "filter"), ({"filter": torch.sqrt}, "arch")):
        with pytest.raises(kf.KeyfoldError, match=missing):
            kf.load(tmp_path / "model", KEY, **given)
    assert torch.equal(kf.load(tmp_path / "model", KEY, arch=linear, filter=torch.sqrt)(IMAGES), model(IMAGES))


def test_a_missing_wrong_or_damaged_key_gives_no_model(bundle):
    beside = bundle.with_suffix(".key")
    with pytest.raises(SecretError, match="needs its key"):
        kf.load(bundle)
    (other := kf.Key(bytes(range(1, 33)))).save(beside)
    for key in (None, other, beside):
        with pytest.raises(SecretError, match="wrong key") as error:
            kf.load(bundle, key)
        assert "01020304" not in str(error.value)
    for content in (beside.read_bytes()[:50], PAGE, b""):
        beside.write_bytes(content)
        with pytest.raises(SecretError, match=r"damaged|not a keyfold key"):
            kf.load(bundle)


def flip_a_bit(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("weights-*", lambda content: content[:-1], "truncated"),
        ("weights-*", lambda _: b"", "truncated"),
        ("weights-*", lambda _: PAGE, "truncated"),
        ("weights-*", lambda content: PAGE.ljust(len(content)), "not a safetensors"),
        ("weights-*", lambda content: content + b"\n", "damaged"),
        ("weights-*", flip_a_bit, "checksum"),
        ("manifest.json", lambda content: content[:200], "cut short"),
        ("manifest.json", lambda _: PAGE, "not a keyfold manifest"),
        ("manifest.json", lambda content: content.replace(b'"V"', b'"D"'), "checksum"),
        ("manifest.json", lambda content: content.replace(b'"format": 3', b'"format": 4'), "upgrade keyfold"),
    ],
)
def test_a_damaged_file_is_named(bundle, name, change, reason):
    file = next(bundle.glob(name))
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(BundleError, match=reason) as error:
        kf.load(bundle, KEY)
    assert str(bundle) in str(error.value)


def test_line_endings_and_indentation_are_not_damage(bundle):
    file = bundle / "manifest.json"
    file.write_bytes(json.dumps(json.loads(file.read_bytes()), indent=1).replace("\n", "\r\n").encode())
    assert kf.load(bundle, KEY).key_check == KEY.check


def test_what_is_no_bundle_is_refused(bundle):
    for path in (bundle / "absent", bundle / "manifest.json"):
        with pytest.raises(BundleError, match="no bundle"):
            kf.load(path)
    weights_of(bundle).unlink()
    with pytest.raises(BundleError, match=r"cannot read.*weights"):
        kf.load(bundle, KEY)


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_a_folder_of_other_work_is_left_as_it_was(tmp_path, plan, name):
    (folder := tmp_path / "work").mkdir(mode=0o755)
    (folder / name).write_text('{"name": "mine"}')
    before = contents(tmp_path), folder.stat().st_mode
    for path in (folder, folder / name):
        with pytest.raises(OutputError, match=r"other work|is a file"):
            kf.save(untrained(), path, overwrite=True)
        with pytest.raises(OutputError, match=r"other work|is a file"):
            resumable.train_plan(plan, allow_chance=True, out=path, overwrite=True)
    assert (contents(tmp_path), folder.stat().st_mode) == before


def test_a_model_is_replaced_only_when_asked_and_never_at_the_cost_of_a_key(bundle):
    with pytest.raises(OutputError, match="already"):
        kf.save(untrained(seed=1), bundle)
    kf.Key.generate().save(bundle.with_suffix(".key"))
    before, newer = contents(bundle.parent), untrained(seed=1)
    newer.generated_key = KEY
    with pytest.raises(OutputError, match="never overwritten"):
        kf.save(newer, bundle, overwrite=True)
    assert contents(bundle.parent) == before
    kf.save(untrained(seed=1), bundle, overwrite=True)
    assert torch.equal(kf.load(bundle, KEY)(IMAGES), newer(IMAGES)) and len(list(bundle.glob("weights-*"))) == 1


def test_a_newer_bundle_is_never_overwritten(bundle):
    forge(bundle, format=4)
    with pytest.raises(OutputError, match="other work"):
        kf.save(untrained(), bundle, overwrite=True)


def test_all_is_private_whatever_the_umask(tmp_path, plan, monkeypatch):
    modes = {}

    def look_and_save(*arguments, **options):
        kf.save(*arguments, **options)
        modes.update({path: path.stat().st_mode for path in tmp_path.rglob("*") if path.name != ".checkpoints"})

    monkeypatch.setattr(resumable, "save", look_and_save)
    umask = os.umask(0)
    try:
        resumable.train_plan(plan, allow_chance=True, out=tmp_path / "model")
    finally:
        os.umask(umask)
    assert {".key", ".checkpoint", ".json", ".safetensors"} <= {path.suffix for path in modes}
    assert not any(mode & 0o077 for mode in modes.values())


def test_no_file_holds_the_key_a_mask_or_the_seed(tmp_path, plan):
    seed = 0x1234_5678_9ABC_DEF0
    secret = Channel(transform=transforms.Projection(), scrambler=scramblers.Noise())
    layout = Layout(channels=(secret, Channel(scrambler=scramblers.Permutation()), Layout.kda(1).channels[0]))
    model = resumable.train_plan(
        plan_training(plan.data, plan.recipe.but(layout=layout)),
        out=tmp_path / "model",
        key=KEY,
        seed=seed,
        allow_chance=True,
    )
    keys = [key._secret for key in (KEY, *(KEY.derive("channel", j) for j in range(3)))]
    masks = [mask.cpu().numpy().tobytes() for member in model.members for mask in member.lens.buffers()]
    forbidden = [*keys, *(key.hex().encode() for key in keys), *masks, str(seed).encode(), seed.to_bytes(8, "little")]
    assert len(masks) == 9
    assert not any(part in content for part in forbidden for content in contents(tmp_path).values())
    assert not any("lens" in name for name in safetensors.torch.load_file(weights_of(tmp_path / "model")))
    assert fields_of(tmp_path / "model")["seeded"]


def test_a_key_is_saved_once_on_a_disk_without_hard_links(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", unsupported)
    KEY.save(tmp_path / "a.key")
    with pytest.raises(OutputError, match="never overwritten"):
        kf.Key.generate().save(tmp_path / "a.key")
    assert kf.Key.load(tmp_path / "a.key") == KEY and len(contents(tmp_path)) == 1


def test_a_damaged_checkpoint_counts_as_none_and_no_name_escapes(tmp_path):
    checkpoints = Checkpoints(tmp_path / "work")
    checkpoints.write("../out", {"x": torch.ones(3)})
    assert checkpoints.read("../out")["x"].tolist() == [1, 1, 1]
    ((file, content),) = contents(tmp_path).items()
    assert file.parent == tmp_path / "work"
    for damaged in (content[:-1], flip_a_bit(content), b""):
        file.write_bytes(damaged)
        assert checkpoints.read("../out") is None


def test_a_kept_model_is_waited_for_and_mended(tmp_path, plan):
    def kept():
        models.append(resumable.trained_once(plan, tmp_path, key=KEY, seed=0, device="cpu"))

    models = []
    kept()
    (folder,) = tmp_path.iterdir()
    weights_of(folder).write_bytes(PAGE)
    with BundleFolder(folder).locked():
        (second := threading.Thread(target=kept)).start()
        second.join(0.2)
        assert len(models) == 1
    second.join()
    assert torch.equal(models[0](IMAGES), models[1](IMAGES)) and weights_of(folder).read_bytes() != PAGE
