import os
import stat

import numpy as np
import pytest
import scipy.stats
import torch
from defence.reference import KEY, SECRET, derived, uniforms

from keyfold.defence import Key
from keyfold.defence.key import as_key
from keyfold.support.errors import OutputError, SecretError


def test_golden_vectors():
    assert KEY.check == "f2c17848761b813d2221953d6b94f4bc"
    assert KEY.derive("channel", 1).check == "526bdf6d5da1eb870e47a5fb4b670424"
    assert KEY.uniform(2).tolist() == [0.02851186535934047, 0.10396772978613311]
    assert KEY.permutation(10).tolist() == [0, 1, 9, 2, 7, 5, 6, 8, 4, 3]


def test_derivation_is_hmac_and_shake():
    assert KEY.derive("channel", 1) == Key(derived(SECRET, "channel", 1))
    assert KEY.check == derived(SECRET, "check")[:16].hex()
    numbers = uniforms(SECRET, 12)
    assert KEY.uniform(3, 4).flatten().tolist() == numbers
    assert KEY.permutation(12).tolist() == sorted(range(12), key=numbers.__getitem__)
    np.testing.assert_allclose(KEY.normal(12), scipy.stats.norm.ppf(numbers), atol=1e-12)


def test_masks_are_uniform_and_sub_keys_unrelated():
    one, other = (KEY.derive(label).uniform(20_000) for label in (0, 1))
    assert scipy.stats.kstest(one, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(one, other)[0, 1]) < 0.03


def test_a_new_key_owes_nothing_to_any_seed():
    def after_seeding():
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return Key.generate()

    assert after_seeding() != after_seeding()


@pytest.fixture
def path(tmp_path):
    KEY.save(tmp_path / "secret.key")
    return tmp_path / "secret.key"


@pytest.mark.skipif(os.name != "posix", reason="file modes are POSIX")
def test_a_key_file_is_private(path):
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_key_file_is_never_overwritten(path):
    with pytest.raises(OutputError, match="never overwritten"):
        Key.generate().save(path)
    assert Key.load(path) == as_key(str(path)) == KEY
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "edit", [lambda text: text.replace("\n", "\r\n"), lambda text: "\ufeff" + text, str.strip, " {}\n\n".format]
)
def test_a_key_file_survives_an_editor(path, edit):
    path.write_bytes(edit(path.read_text()).encode())
    assert Key.load(path) == KEY


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace("0a0b", "0a0c"), "damaged"),
        (lambda text: text[:50], "damaged"),
        (lambda text: text * 2, "damaged"),
        (lambda text: text.replace("v1", "v2"), "upgrade"),
        (lambda text: text.partition(":")[2], "not a keyfold key"),
        (lambda text: "", "not a keyfold key"),
    ],
)
def test_a_bad_key_file_is_named_but_not_quoted(path, edit, message):
    path.write_text(edit(path.read_text()))
    with pytest.raises(SecretError, match=message) as caught:
        Key.load(path)
    assert path.name in str(caught.value)
    assert SECRET.hex()[:12] not in str(caught.value)


def test_a_key_given_in_place_of_its_path_is_not_echoed(path):
    for mistake in (path.read_text(), SECRET.hex(), SECRET, 5):
        with pytest.raises(SecretError) as caught:
            as_key(mistake)
        assert SECRET.hex()[:12] not in str(caught.value)


def test_a_key_never_shows_itself():
    assert repr(KEY) == str(KEY) == f"{KEY}" == repr(Key.generate())
    with pytest.raises(SecretError) as caught:
        Key(b"hunter2")
    assert "hunter2" not in str(caught.value)
