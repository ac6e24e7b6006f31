"""Write small data sets in each format, from the formats' descriptions and without keyfold."""

import gzip
import io
import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

NAMES = ("cat", "crème brûlée", "dog")


def pictures(count, shape=(6, 5, 3), seed=0):
    """Return distinct N×H×W×C images and labels that cycle through three classes."""
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8), np.arange(count) % 3


def encode(image, format="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def folders(root, images, labels, names=NAMES, prefix=""):
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        put(root / names[label] / f"{prefix}{row}.png", encode(image))
    return root


def expected(images, labels, names=NAMES):
    """Return sorted (pixels, class name) pairs, to compare with `contents`."""
    planes = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
    return sorted((image.tobytes(), names[label]) for image, label in zip(planes, labels, strict=True))


def contents(data, *splits):
    parts = [getattr(data, name) for name in splits or ("train", "val", "test")]
    return sorted((x.numpy().tobytes(), data.classes[y]) for part in parts for x, y in zip(*part, strict=True))


def idx(array):
    return b"\0\0\x08" + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def idx_files(root, prefix, images, labels, packed=False):
    for name, array in (("images-idx3", images), ("labels-idx1", labels)):
        content = gzip.compress(idx(array), mtime=0) if packed else idx(array)
        put(root / f"{prefix}-{name}-ubyte{'.gz' * packed}", content)
    return root


def parquet(images, labels, names=NAMES, column="image"):
    features = {column: {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": list(names)}}
    table = pa.table({column: [{"bytes": encode(image), "path": None} for image in images], "label": list(labels)})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, file := io.BytesIO())
    return file.getvalue()


def python2_pickle(record):
    """Pickle as Python 2 and old NumPy did when CIFAR was published."""

    def dump(value):
        if isinstance(value, int):
            return b"J" + struct.pack("<i", value)
        if isinstance(value, str | bytes):
            raw = value.encode() if isinstance(value, str) else value
            return b"T" + struct.pack("<I", len(raw)) + raw
        if isinstance(value, list):
            return b"](" + b"".join(map(dump, value)) + b"e"
        empty = b"cnumpy.core.multiarray\n_reconstruct\nq\x07cnumpy\nndarray\nq\x08K\x00\x85U\x01b\x87Rq\t"
        dtype = b"cnumpy\ndtype\nq\nU\x02u1K\x00K\x01\x87Rq\x0b(K\x03U\x01|NNN" + dump(-1) * 2 + b"K\x00tb"
        shape = b"".join(map(dump, value.shape)) + b"\x86"
        return empty + b"(K\x01" + shape + dtype + b"\x89" + dump(value.tobytes()) + b"tb"

    return b"\x80\x02}q\x01(" + b"".join(dump(key) + dump(value) for key, value in record.items()) + b"u."


def cifar_files(images, labels, *, binary, hundred=False, names=("cat", "bird", "dog")):
    """Return a download's files by name. The last sixth of the images is the test set."""
    rows = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
    parts = np.array_split(np.arange(len(rows)), 6)
    batches = {f"data_batch_{n + 1}": part for n, part in enumerate(parts[:5])} | {"test_batch": parts[5]}
    if hundred:
        batches = {"train": np.concatenate(parts[:5]), "test": parts[5]}
    if binary:
        heads = np.stack([labels * 0 + 19, labels] if hundred else [labels], 1).astype(np.uint8)
        files = {f"{name}.bin": np.hstack([heads, rows])[part].tobytes() for name, part in batches.items()}
        return files | {"fine_label_names.txt" if hundred else "batches.meta.txt": "\n".join(names).encode() + b"\n\n"}
    fine = "fine_" * hundred
    files = {n: python2_pickle({f"{fine}labels": labels[p].tolist(), "data": rows[p]}) for n, p in batches.items()}
    return files | {"meta" if hundred else "batches.meta": python2_pickle({f"{fine}label_names": list(names)})}
