"""Transforms and keyed processing."""

import hashlib

import numpy as np
import pytest
import pywt
import scipy.fft
import scipy.stats
import torch
from defence.reference import KEY, SECRET, derived, uniforms
from hypothesis import given, settings
from hypothesis import strategies as st

from keyfold import defence
from keyfold.defence import Channel, Key, Layout

SIZES = st.tuples(st.integers(1, 17), st.integers(1, 17))
quickly = settings(max_examples=25, derandomize=True, deadline=None, database=None)


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def coefficients(transform, image):
    seen = []
    transform.build(*image.shape, KEY)(image, lambda values: seen.append(values) or values)
    return seen[0].detach().numpy()


def draws(secret, size):
    return np.reshape(uniforms(secret, size[0] * size[1]), size)


def quadrant(band, size):
    down, across = (size[0] + 1) // 2, (size[1] + 1) // 2
    marks = np.zeros(size, bool)
    marks[
        slice(down, None) if band in "VD" else slice(down), slice(across, None) if band in "HD" else slice(across)
    ] = 1
    return marks


@quickly
@given(SIZES, st.sampled_from([1, 3]), st.sampled_from("LVHD"))
def test_the_papers_channel_agrees_with_scipy(size, planes, band):
    images = noise(2, planes, *size)
    signs = np.where(quadrant(band, size) & (draws(derived(SECRET, "classifier", 2), size) < 0.5), -1, 1)
    spectrum = scipy.fft.dctn(images.double().numpy(), axes=(2, 3), norm="ortho")
    seen = Channel(scrambler=defence.SignFlips(bands=band)).keyed_transform((planes, *size), KEY, 2)(images)
    np.testing.assert_allclose(seen, scipy.fft.idctn(spectrum * signs, axes=(2, 3), norm="ortho"), atol=1e-5)


@quickly
@given(SIZES)
def test_the_dft_is_numpys_in_real_form(size):
    def along_rows(values):
        length = values.shape[1]
        spectrum = np.fft.rfft(values, norm="ortho")
        spectrum[:, 1 : (length + 1) // 2] *= 2**0.5
        pairs = np.stack([spectrum.real, -spectrum.imag], 2).reshape(len(values), -1)
        return np.delete(pairs, 1, 1)[:, :length]

    image = noise(*size)
    expected = along_rows(along_rows(image.double().numpy()).T).T
    np.testing.assert_allclose(coefficients(defence.DFT(), image), expected, atol=1e-5)


@quickly
@given(SIZES)
def test_the_dwt_is_pywavelets_haar(half):
    image = noise(2 * half[0], 2 * half[1])
    low, (down, across, diagonal) = pywt.dwt2(image.numpy(), "haar")
    expected = np.block([[low, across], [down, diagonal]])
    np.testing.assert_allclose(coefficients(defence.DWT(), image), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["Identity", "DCT", "DFT", "DWT", "Projection", "Learnable"])
@quickly
@given(SIZES)
def test_a_transform_is_orthonormal_whatever_it_learns(name, size):
    basis, images = getattr(defence, name)().build(*size, KEY), noise(2, 3, *size)
    with torch.no_grad():
        for weight in basis.parameters():
            weight += noise(len(weight))
        for matrix in basis.matrices():
            torch.testing.assert_close(matrix @ matrix.T, torch.eye(len(matrix)), atol=1e-5, rtol=0)
        torch.testing.assert_close(basis(images, torch.nn.Identity()), images, atol=1e-5, rtol=0)


def test_a_projection_is_gram_schmidt_on_the_keys_normals():
    normals = scipy.stats.norm.ppf(draws(derived(SECRET, "down"), (8, 4)))
    rows = []
    for column in normals.T:
        rest = column - sum(row * (row @ column) for row in rows)
        rows.append(rest / np.linalg.norm(rest))
    basis = defence.Projection(keep=0.5).build(8, 6, KEY)
    assert basis.size == (4, 3)
    np.testing.assert_allclose(basis.down, rows, atol=1e-6)


def test_a_channel_that_changes_nothing_does_not_count_as_keyed():
    assert Channel(transform=defence.Projection(keep=0.5)).keyed
    assert not Channel(transform=defence.Projection()).keyed


SIZE = (6, 7)
VALUES = np.arange(1.0, 43).reshape(SIZE)
REGION = quadrant("V", SIZE) | quadrant("D", SIZE)
DRAWS = draws(SECRET, SIZE)


def scrambled(block):
    planes = block.build(SIZE, KEY)(torch.from_numpy(VALUES).float().expand(2, 3, *SIZE))
    assert (planes == planes[0, 0]).all()
    return planes[0, 0].numpy()


def test_sign_flips():
    expected = np.where(REGION & (DRAWS < 0.3), -VALUES, VALUES)
    np.testing.assert_array_equal(scrambled(defence.SignFlips(bands="VD", amount=0.6)), expected)


def test_secret_bands():
    inside = np.zeros(SIZE, bool)
    for down, across in draws(derived(SECRET, "places"), (2, 2)):
        inside[int(down * 4) :, int(across * 4) :][:3, :4] = True
    expected = np.where(inside & (DRAWS < 0.5), -VALUES, VALUES)
    np.testing.assert_array_equal(scrambled(defence.SecretBands(count=2, size=0.5)), expected)


def test_permutation():
    moved, expected = REGION & (DRAWS < 0.7), VALUES.copy()
    expected[moved] = VALUES[moved][np.argsort(uniforms(derived(SECRET, "order"), moved.sum()))]
    np.testing.assert_array_equal(scrambled(defence.Permutation(bands="VD", amount=0.7)), expected)


def test_sampling():
    expected = np.where(REGION & (DRAWS < 0.4), 0, VALUES)
    np.testing.assert_array_equal(scrambled(defence.Sampling(bands="VD", amount=0.4)), expected)


def test_noise():
    expected = VALUES + REGION * scipy.stats.norm.ppf(DRAWS, scale=0.3)
    np.testing.assert_allclose(scrambled(defence.Noise(bands="VD", amount=0.3)), expected, atol=1e-5)


GOLDEN = {
    "SignFlips": "e2032e41a90d2a78",
    "SecretBands": "356eef01ffb73d1a",
    "Permutation": "ded5b1cb35c46914",
    "Sampling": "4477b6b08b614912",
    "Noise": "4ff4dc60c42f6b39",
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_masks(name):
    """A change here would make every saved keyed model answer wrongly."""
    layout = Layout(channels=(Channel(), Channel(scrambler=getattr(defence, name)(), classifiers=2)))
    model = defence.Ensemble(layout, (1, 8, 8), 2, [torch.nn.Identity()] * 3, KEY)
    hundredths = (model.members[2].lens.change.mask * 100).round().long().flatten().tolist()
    assert hashlib.sha256(str(hundredths).encode()).hexdigest()[:16] == GOLDEN[name]


def test_each_channel_classifier_and_key_has_its_own_mask():
    layout = Layout(channels=(Channel(scrambler=defence.SignFlips(), classifiers=2),) * 2)
    masks = {
        tuple(member.lens.change.mask.flatten().tolist())
        for key in (KEY, Key(bytes(32)))
        for member in defence.Ensemble(layout, (1, 8, 8), 2, [torch.nn.Identity()] * 4, key).members
    }
    assert len(masks) == 8


def test_the_open_band_is_what_every_channel_passes_unchanged():
    _, unchanged = Layout.kda(3).open_band((1, *SIZE))
    np.testing.assert_array_equal(unchanged, quadrant("L", SIZE))
    assert Layout(channels=(Channel(scrambler=defence.SignFlips()),)).open_band((1, *SIZE)) is None
