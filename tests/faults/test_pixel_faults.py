"""Image files that were misread, or read otherwise than the model's own library reads them."""

import hashlib
import json
import struct
import zlib

import numpy as np
import pytest
import safetensors.torch
import torch
from data.writers import NAMES, contents, encode, expected, pictures, put
from PIL import Image

import keyfold as kf
from keyfold.data import Preprocessing, decoding, read_images
from keyfold.imaging import pixels
from keyfold.support.errors import DataError, ModelError

GREY, LABELS = pictures(40, (8, 8))
COLOUR = pictures(40, (8, 8, 3))[0]


def deep_png(values):
    """Write H×W×C 16-bit values as a PNG, which Pillow cannot."""
    height, width, bands = values.shape
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        for name, body in chunks.items()
    )


def tiff(values, *, packed=False, extra=None, planar=False):
    """Write H×W×C unsigned values as a TIFF of one strip."""
    height, width, bands = values.shape
    strip = values.astype(values.dtype.newbyteorder("<")).tobytes()
    strip = zlib.compress(strip) if packed else strip
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if packed else 1, 262: 2 if bands > 2 else 1}
    tags |= {273: 8, 277: bands, 278: height, 279: len(strip), 284: 1 + planar} | (
        {} if extra is None else {338: extra}
    )
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + struct.pack("<H", len(tags)) + entries + bytes(4)


def widened(image, bits):
    return np.round(image / 255 * (2**bits - 1)).astype(np.uint16 if bits <= 16 else np.uint32)


def write(root, files):
    for row, content in enumerate(files):
        put(root / NAMES[LABELS[row]] / f"{row:02}.png", content)
    return root


def frames(format, **options):
    return encode(COLOUR[0], format, save_all=True, append_images=[Image.fromarray(COLOUR[1])], **options)


def cut_out(image):
    """Give an image the alpha of a disc with a soft edge."""
    rows, columns = (np.linspace(-1, 1, side) for side in image.shape[:2])
    alpha = np.clip(3 - 3 * np.hypot(rows[:, None], columns), 0, 1)
    return np.dstack([image, (255 * alpha).round().astype(np.uint8)])


DEEP = {
    **{f"{bits} bits in PNG": (GREY, lambda x, bits=bits: encode(widened(x, bits))) for bits in (8, 10, 12, 14, 16)},
    "12 bits in TIFF": (GREY, lambda x: encode(x.astype(np.uint16) * 16, "TIFF")),
    "signed 32-bit TIFF": (GREY, lambda x: encode(widened(x, 20).astype(np.int32), "TIFF")),
    "unsigned 32-bit TIFF": (GREY, lambda x: tiff(widened(x, 32)[..., None])),
    "floats to 255": (GREY, lambda x: encode(x.astype(np.float32), "TIFF")),
    "floats from -1 to 1": (GREY, lambda x: encode((x / 127.5 - 1).astype(np.float32), "TIFF")),
    "grey and alpha": (GREY, lambda x: deep_png(np.dstack([widened(x, 12), np.full(x.shape, 65535)]))),
    "colour PNG": (COLOUR, lambda x: deep_png(widened(x, 12))),
    "colour and alpha": (COLOUR, lambda x: deep_png(np.dstack([widened(x, 12), np.full((8, 8), 4095)]))),
    "colour TIFF": (COLOUR, lambda x: tiff(widened(x, 8))),
    "compressed colour TIFF": (COLOUR, lambda x: tiff(widened(x, 12), packed=True)),
    "colour PPM": (COLOUR, lambda x: b"P6 8 8 65535\n" + widened(x, 12).astype(">u2").tobytes()),
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_files_load_as_their_8_bit_originals(tmp_path, kind):
    images, writer = DEEP[kind]
    images = np.concatenate([images[:-1], images[-1:] // 5])  # A scale for each image would brighten this one.
    data = kf.load_data(write(tmp_path, map(writer, images)))
    if kind == "grey and alpha":
        images = images[..., None].repeat(data.preprocessing.channels, 3)
    assert contents(data) == expected(images, LABELS)


def test_the_scale_comes_from_all_files_and_is_cached_with_them(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MIN_CACHED_BYTES", 0)
    images = GREY // 5
    images[38] = GREY[38]  # the last file of the last class
    write(tmp_path / "scans", (encode(widened(image, 12)) for image in images))
    for _ in range(2):
        assert contents(kf.load_data(tmp_path / "scans")) == expected(images, LABELS)


def test_a_bundle_keeps_the_scale_and_refuses_files_beyond_it(tmp_path):
    write(tmp_path / "scans", (encode(widened(image, 12)) for image in GREY))
    model = kf.train(tmp_path / "scans", "plain", arch="tiny", epochs=1, device="cpu", allow_chance=True)
    kf.save(model, tmp_path / "model")
    preprocessing = kf.load(tmp_path / "model").preprocessing
    dark = GREY[0] // 5
    for content in (encode(widened(dark, 12)), encode(dark)):
        assert (preprocessing.decode(content)[0].numpy() == dark).all()
    with pytest.raises(DataError, match="outside the model's range of 0 to 4,095"):
        preprocessing.decode(encode(widened(GREY[0], 16)))
    with pytest.warns(UserWarning, match=r"another bit depth: .*odd\.png"):
        read_images([put(tmp_path / "odd.png", encode(widened(GREY[0], 8)))], preprocessing)


def test_a_pillow_image_keeps_its_depth_as_a_file(tmp_path):
    write(tmp_path, (pixels.as_file(Image.fromarray(widened(image, 12))) for image in GREY))
    assert contents(kf.load_data(tmp_path)) == expected(GREY, LABELS)


def test_mixed_depths_are_refused(tmp_path):
    write(tmp_path, (encode(widened(image, 16 if row == 38 else 12)) for row, image in enumerate(GREY)))
    with pytest.raises(DataError, match=r"another bit depth.*38\.png"):
        kf.load_data(tmp_path)


def test_a_model_of_8_bit_files_takes_a_scale_only_from_a_data_set(tmp_path):
    preprocessing = kf.load_data(write(tmp_path / "photos", map(encode, GREY))).preprocessing
    scans = write(tmp_path / "scans", (encode(widened(image, 12)) for image in GREY))
    assert contents(kf.load_data(scans, preprocessing=preprocessing)) == expected(GREY, LABELS)
    assert (preprocessing.decode(encode(widened(GREY[0], 16)))[0].numpy() == GREY[0]).all()
    with pytest.raises(DataError, match="no scale for such files"):
        read_images([scans / "cat/00.png"], preprocessing)


FOUR_BANDS = np.dstack([COLOUR[0], GREY[1]])
TOO_MUCH = {
    "data in alpha": (encode(FOUR_BANDS), "alpha band looks like data"),
    "data beside grey": (encode(FOUR_BANDS[..., 2:]), "alpha band looks like data"),
    "data in 16-bit alpha": (deep_png(widened(FOUR_BANDS, 16)), "alpha band looks like data"),
    "an empty fourth band": (encode(FOUR_BANDS * np.uint8([1, 1, 1, 0])), "alpha band looks like data"),
    "an extra TIFF band": (tiff(FOUR_BANDS, extra=0), "4 bands"),
    "an undeclared TIFF band": (tiff(cut_out(COLOUR[0])), "4 bands"),
    "six TIFF bands": (tiff(np.dstack(COLOUR[:2])), "bands"),
    "16-bit planes": (tiff(widened(COLOUR[0], 12), planar=True), "separate planes"),
    "pages": (frames("TIFF"), "several pages"),
    **{format: (frames(format), "several frames") for format in ("GIF", "PNG", "WEBP")},
    "NaN": (encode(np.full((8, 8), np.nan, np.float32), "TIFF"), "NaN"),
}


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_a_file_that_holds_more_than_is_kept_is_refused_by_name(tmp_path, kind):
    content, reason = TOO_MUCH[kind]
    write(tmp_path, [*map(encode, COLOUR[:5]), content])
    with pytest.raises(DataError, match=rf"05\.png: .*{reason}"):
        kf.load_data(tmp_path)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize(
    "image",
    [cut_out(COLOUR[0]), np.dstack([COLOUR[0], GREY[0] * 0 + 128]), FOUR_BANDS * np.uint8([0, 0, 0, 1])],
    ids=["cut-out", "evenly translucent", "ink"],
)
def test_real_transparency_is_laid_on_white(tmp_path, image, format):
    decoded = read_images([put(tmp_path / "image", encode(image, format))], None)[1][0].permute(1, 2, 0).numpy()
    alpha = image[..., 3:] / 255
    assert np.abs(decoded - (alpha * image[..., :3] + (1 - alpha) * 255)).max() <= 1


def test_previews_are_not_further_frames(tmp_path):
    files = [put(tmp_path / "a.jpg", frames("MPO")), put(tmp_path / "b.tif", frames("TIFF", tiffinfo={254: 1}))]
    for path, decoded in zip(files, read_images(files, None)[1], strict=True):
        with Image.open(path) as image:
            assert (decoded.permute(1, 2, 0).numpy() == np.asarray(image)).all()


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(image, exif=exif)


PATTERN = (np.arange(23 * 31 * 4).reshape(23, 31, 4) ** 2 % 251).astype(np.uint8)
OLD_FILES = {
    "colour": encode(PATTERN[..., :3]),
    "turned": turned(PATTERN[..., :3]),
    "thin": encode(np.tile(PATTERN[:3, :, :3], (1, 9, 1))),
    "alpha": encode(PATTERN),
    "extra band": tiff(PATTERN, extra=0),
    "12 bits": encode(widened(PATTERN[..., 0], 12)),
    "16-bit colour": deep_png(widened(PATTERN, 14)),
    "floats": encode(PATTERN[..., 0] / np.float32(9000), "TIFF"),
    "pages": encode(PATTERN[..., 0], "TIFF", save_all=True, append_images=[Image.fromarray(PATTERN[..., 1])]),
}
OLD_MANIFESTS = [
    {"channels": 1, "height": 23, "width": 31},
    {"channels": 3, "height": 12, "width": 9, "crop_fraction": 0.875, "interpolation": "bicubic"},
    {"channels": 3, "height": 16, "width": 16, "resize": "squash", "crop_fraction": 0.75, "crop_rounding": "down"},
]
# The digests of what keyfold 0.3.0 decodes.
GOLDEN = {
    "colour": "29006ed306cef58a",
    "turned": "e9f555e2e94e31dc",
    "thin": "1000537656fe8f1d",
    "alpha": "7bdbb1edc932a01b",
    "extra band": "29006ed306cef58a",
    "12 bits": "eacecade57f5b74c",
    "16-bit colour": "cd2c0c29a2f59564",
    "floats": "343eb0661a8f610f",
    "pages": "f8fab47b694380b3",
}


def old_digest(kind):
    stored = [Preprocessing.model_validate_json(json.dumps(fields)) for fields in OLD_MANIFESTS]
    return hashlib.sha256(b"".join(one.decode(OLD_FILES[kind]).numpy().tobytes() for one in stored)).hexdigest()[:16]


@pytest.mark.parametrize("kind", OLD_FILES)
def test_an_old_manifest_decodes_as_it_did(kind):
    # Before version 13, Pillow resizes the turned image one grey level differently, in 0.3.0 too.
    older = {"turned": "1981658934f1b008"} if int(Image.__version__.partition(".")[0]) < 13 else {}
    assert old_digest(kind) == (GOLDEN | older)[kind]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("resize", ["crop", "squash", "border"])
@pytest.mark.parametrize("rounding", ["nearest", "down"])
@pytest.mark.parametrize("fraction", [0.5, 0.875, 0.95, 1.0])
def test_an_encoded_image_decodes_to_the_same_pixels(channels, resize, rounding, fraction):
    preprocessing = Preprocessing(
        channels=channels, height=21, width=34, resize=resize, crop_fraction=fraction, crop_rounding=rounding
    )
    image = torch.randint(256, preprocessing.shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(preprocessing.decode(preprocessing.encode(image)), image)


def test_an_image_without_the_border_that_every_file_gets_has_no_file():
    preprocessing = Preprocessing(channels=3, height=8, width=8, crop_fraction=1.3)
    bordered = preprocessing.decode(encode(COLOUR[0]))
    assert torch.equal(preprocessing.decode(preprocessing.encode(bordered)), bordered)
    with pytest.raises(DataError, match="puts a border"):
        preprocessing.encode(torch.from_numpy(COLOUR[0]).permute(2, 0, 1))


@pytest.fixture
def photos(tmp_path):
    wide, tall, thin = (pictures(1, (*size, 3))[0][0] for size in ((211, 300), (90, 47), (9, 500)))
    files = [encode(wide, "JPEG"), encode(tall), encode(thin), encode(cut_out(wide)), turned(wide)]
    return [put(tmp_path / f"photo{row}.png", content) for row, content in enumerate(files)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"crop_pct": 1.15},
        {"crop_pct": 1.15, "crop_mode": "squash"},
        {"crop_pct": 0.9, "crop_mode": "border"},
        {"interpolation": "nearest"},
        {"interpolation": "lanczos", "input_size": (3, 48, 71)},
        {"crop_pct": 1.1, "input_size": (3, 110, 110)},
    ],
    ids=str,
)
def test_a_timm_model_gets_timms_pixels(tmp_path, photos, settings):
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_resnet", pretrained_cfg_overlay=settings)
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network), normalize=False)
    preprocessing = kf.open_model(f"timm:local-dir:{tmp_path}").preprocessing
    for photo in photos:
        with Image.open(photo) as image:
            assert torch.equal(preprocessing.decode(photo), transform(image.convert("RGB"))), photo.name
    if settings.get("crop_pct", 1) <= 1:
        noise = torch.from_numpy(pictures(1, preprocessing.shape)[0][0])
        with Image.open(put(tmp_path / "saved.png", preprocessing.encode(noise))) as image:
            assert torch.equal(transform(image), noise)


SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
SMALL |= {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}


def save_transformer(folder, processor, family="ViT", **settings):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        **({"vision_config": SMALL} if family in ("CLIP", "Siglip") else SMALL)
    )
    getattr(transformers, f"{family}ForImageClassification")(config).save_pretrained(folder)
    (made := getattr(transformers, f"{processor}ImageProcessorPil")(**settings)).save_pretrained(folder)
    return made


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(("ViT", {"size": SQUARE, "resample": resample}) for resample in range(6)),
        ("Bit", {"size": {"shortest_edge": 27}, "crop_size": SQUARE}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
    ],
    ids=str,
)
def test_a_transformers_model_gets_its_processors_pixels(tmp_path, photos, family, settings):
    processor = save_transformer(tmp_path, family, **settings)
    load_image = pytest.importorskip("transformers.image_utils").load_image
    preprocessing = kf.open_model(f"hf:{tmp_path}").preprocessing
    for photo in photos:
        own = processor(load_image(str(photo)), do_rescale=False, do_normalize=False, return_tensors="pt")
        assert torch.equal(preprocessing.decode(photo), own["pixel_values"][0]), photo.name


def test_a_processor_that_cannot_be_matched_is_refused_but_for_fine_tuning(tmp_path):
    save_transformer(tmp_path, "DeiT", size={"height": 40, "width": 57}, crop_size=SQUARE)
    with pytest.raises(ModelError, match="cannot prepare images as its processor does"):
        kf.open_model(f"hf:{tmp_path}")
    assert kf.open_architecture(f"hf:{tmp_path}")[1].shape == (3, 32, 32)


def test_a_timm_transformer_takes_its_weights_at_another_size(tmp_path):
    network = pytest.importorskip("timm").create_model("test_vit").eval()
    safetensors.torch.save_file(network.state_dict(), tmp_path / "w.safetensors")
    opened = kf.open_model("timm:test_vit", weights=tmp_path / "w.safetensors", size=64, device="cpu")
    network.set_input_size(64)
    images = torch.rand(2, *opened.preprocessing.shape)
    torch.testing.assert_close(opened.model(images), network((images - 0.5) / 0.5))


@pytest.mark.parametrize("family", ["ViT", "DeiT", "Beit", "Dinov2", "CLIP", "Siglip"])
def test_a_transformers_model_takes_another_size(tmp_path, family):
    save_transformer(tmp_path, "ViT", family, size=SQUARE)
    opened = kf.open_model(f"hf:{tmp_path}", size=48, device="cpu")
    assert opened.model(torch.rand(3, *opened.preprocessing.shape)).shape == (3, 2)
