import os
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from data.writers import NAMES, contents, encode, expected, folders, pictures, put
from PIL import Image

from keyfold.data import Preprocessing, load_data, read_images
from keyfold.imaging import pixels
from keyfold.support.errors import DataError, SettingError

X, Y = pictures(12)
COLOUR, GREY = X[0], X[0, ..., 0]
NATIVE = Preprocessing(channels=3, height=6, width=5)


def decoded(content, preprocessing=NATIVE):
    return preprocessing.decode(content).permute(1, 2, 0).numpy()


def palette_image():
    image = Image.frombytes("P", (5, 6), bytes(range(30)))
    image.putpalette(COLOUR.tobytes())
    return image


@pytest.mark.parametrize(
    "content",
    [
        *(encode(COLOUR, format) for format in ("PNG", "BMP", "TIFF", "PPM")),
        encode(COLOUR, "WEBP", lossless=True),
        encode(palette_image()),
        encode(palette_image(), "GIF"),
        encode(np.dstack([COLOUR, np.full_like(GREY, 255)])),
        encode(Image.frombytes("CMYK", (5, 6), np.dstack([255 - COLOUR, GREY * 0]).tobytes()), "TIFF"),
    ],
    ids=["png", "bmp", "tiff", "ppm", "webp", "palette", "gif", "alpha", "cmyk"],
)
def test_colour_formats_give_the_same_pixels(content):
    assert (decoded(content) == COLOUR).all()


@pytest.mark.parametrize(
    ("array", "format"),
    [(GREY, "PNG"), *((GREY * np.uint16(257), f) for f in ("PNG", "TIFF", "PPM")), (GREY / np.float32(255), "TIFF")],
)
def test_grey_of_any_depth_gives_the_same_pixels(array, format):
    assert (decoded(encode(array, format)) == GREY[..., None]).all()


def test_a_cmyk_jpeg_keeps_its_colour():
    content = encode(Image.new("RGB", (5, 6), (200, 40, 90)).convert("CMYK"), "JPEG", quality=95)
    assert np.abs(decoded(content) - np.array([200, 40, 90])).max() <= 2


def test_transparent_pixels_are_white():
    assert (decoded(encode(np.dstack([COLOUR, GREY * 0]))) == 255).all()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "JPEG"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(tmp_path, format, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.rot90(COLOUR, turns)
    # What the file holds after any loss, without the tag
    held = read_images([put(tmp_path / "plain", encode(stored, format))], None)[1]
    upright = read_images([put(tmp_path / "tagged", encode(stored, format, exif=exif))], None)[1]
    assert torch.equal(upright, held.rot90(-turns, (2, 3)))


def test_a_messy_folder_reads_as_the_clean_one(tmp_path):
    forms = [("PNG", ".PNG"), ("BMP", " copy é.Bmp"), ("TIFF", ".tif"), ("PNG", ".jpg"), ("PNG", "")]
    for row, (image, label) in enumerate(zip(X, Y, strict=True)):
        format, suffix = forms[row % len(forms)]
        folder = tmp_path / "messy" / unicodedata.normalize("NFD", NAMES[label]) / ("2024" if row % 2 else "")
        put(folder / f"{row}{suffix}", encode(image, format))
    for litter in (".DS_Store", "cat/Thumbs.db", "cat/._0.PNG", "__MACOSX/cat/x.png", "dog/notes.txt", "README.md"):
        put(tmp_path / "messy" / litter, "litter")
    (tmp_path / "messy/cat/loop").symlink_to(tmp_path / "messy")
    messy, clean = load_data(tmp_path / "messy"), load_data(folders(tmp_path / "clean", X, Y))
    assert contents(messy) == expected(X, Y)
    assert (messy.train.fingerprint, messy.test.fingerprint) == (clean.train.fingerprint, clean.test.fingerprint)


def test_mixed_sizes_and_modes_come_out_as_single_files_do(tmp_path):
    # The odd ones come last, after the files from which the shape is first guessed.
    images = [*pictures(40, (8, 8))[0], pictures(1, (20, 31, 3))[0][0], pictures(1, (17, 9, 3))[0][0]]
    folders(tmp_path, images, [0] * 40 + [2, 2])
    data = load_data(tmp_path)
    assert data.preprocessing.shape == (3, 8, 8)
    singly = [(data.preprocessing.decode(path).numpy().tobytes(), path.parent.name) for path in tmp_path.glob("*/*")]
    assert contents(data) == sorted(singly)


def test_arrays_are_resized_as_their_files_are(tmp_path):
    arrays, files = load_data((X, np.array(NAMES)[Y]), size=(4, 9)), load_data(folders(tmp_path, X, Y), size=(4, 9))
    assert contents(arrays) == contents(files)


def test_stored_arrays_of_the_right_size_are_still_cropped_as_files_are(tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=np.array(NAMES)[Y])
    cropped = NATIVE.model_copy(update={"crop_fraction": 0.7})
    files = load_data(folders(tmp_path / "files", X, Y), preprocessing=cropped)
    assert contents(load_data(tmp_path / "data.npz", preprocessing=cropped)) == contents(files) != expected(X, Y)


@pytest.mark.parametrize("resize", ["crop", "squash"])
def test_resizing_is_that_of_torch(resize):
    image = pictures(1, (40, 80, 3))[0][0]
    result = Preprocessing(channels=3, height=16, width=16, resize=resize, crop_fraction=0.8).decode(encode(image))
    width = 40 if resize == "crop" else 20
    planes = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    whole = torch.nn.functional.interpolate(planes, (20, width), mode="bilinear", antialias=True)[0]
    assert (result - whole[:, 2:18, width // 2 - 8 : width // 2 + 8]).abs().max() <= 1


@pytest.mark.parametrize("count", [12, 90], ids=["in process", "in workers"])
def test_all_corrupt_images_are_named_in_one_message(tmp_path, count):
    folders(tmp_path, *pictures(count))
    jpeg = encode(pictures(1, (64, 64, 3))[0][0], "JPEG")
    bad = {"cat/cut.jpg": jpeg[:-500], "dog/empty.png": b"", "dog/text.JPG": b"hello", "dog/phone.heic": b"ftypheic"}
    for name, content in bad.items():
        put(tmp_path / name, content)
    (tmp_path / "cat/link.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "cat/pipe.png")
    with pytest.raises(DataError, match=f"6 of {count + 6} images") as caught:
        load_data(tmp_path)
    assert all(name in str(caught.value) for name in [*bad, "link.png", "pipe.png"])


@pytest.mark.parametrize(
    ("stray", "message"),
    [("x.png", "no class folder"), ("extra/x.png", "move or rename extra"), ("test/cats/x.png", "class 'cats'")],
)
def test_an_image_in_the_wrong_place_is_not_passed_over(tmp_path, stray, message):
    folders(tmp_path / "train", X[1:], Y[1:])
    put(tmp_path / stray, encode(COLOUR))
    with pytest.raises(DataError, match=message):
        load_data(tmp_path)


@pytest.mark.parametrize("side", [9_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    header = b"IHDR" + struct.pack(">II", side, side) + encode(COLOUR)[24:29]
    content = encode(COLOUR)[:12] + header + struct.pack(">I", zlib.crc32(header)) + encode(COLOUR)[33:]
    with pytest.raises(DataError, match="over the limit of 80,000,000 pixels"):
        NATIVE.decode(content)


@pytest.mark.parametrize(("name", "size"), [("cat/a.jpg", pixels.MAX_FILE_BYTES), ("a.csv", 500_000_000)])
def test_too_large_a_file_is_refused_unread(tmp_path, name, size):
    os.truncate(put(tmp_path / name, b""), size + 1)
    with pytest.raises(DataError, match=f"over the limit of {size:,}"):
        load_data(tmp_path)


def test_a_long_thin_image_is_not_enlarged_whole():
    square = Preprocessing(channels=1, height=512, width=512)
    assert (square.decode(encode(np.full((1, 60_000), 77, np.uint8))) == 77).all()


@pytest.mark.parametrize("size", [0, 4097, (1, 2, 3), "big"])
def test_impossible_sizes(size):
    with pytest.raises(SettingError, match="size must be"):
        load_data((X, Y), size=size)
