"""Damaged files either load or raise KeyfoldError. KEYFOLD_FUZZ sets the number of rounds."""

import gzip
import io
import os
import random
import tarfile
import zipfile

import numpy as np
import pytest
from data.writers import cifar_files, encode, idx, parquet, pictures, put

from keyfold.data import load_data
from keyfold.support.errors import KeyfoldError

ROUNDS = int(os.environ.get("KEYFOLD_FUZZ", 200))
TOKENS = [
    b"\0",
    b"\xff\xff\xff\xff",
    b"\x7f\xff\xff\xff",
    b'"',
    b"\n",
    b",",
    b";",
    b"-1",
    b"9" * 30,
    b"../",
    b"x" * 300,
]
X, Y = pictures(6, (4, 4))


def mutate(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        # Structure sits at both ends of a file, and pixels in between.
        near = rng.randrange(min(len(content), 200) + 1)
        at = rng.choice([near, len(content) - near, rng.randrange(len(content) + 1)])
        new = rng.choice([rng.randbytes(1), rng.choice(TOKENS), b"", content[near : near + 20]])
        content[at : at + rng.choice([len(new), len(new), 0, 1, 4, len(content)])] = new
    return bytes(content)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return {"data.npz": file.getvalue()}


def tarred(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return {"data.tar": file.getvalue()}


IDX = {"train-images-idx3-ubyte": idx(X), "train-labels-idx1-ubyte": idx(Y)}
ARRAYS = {"x.npy": npy(X), "y.npy": npy(Y), "classes.npy": npy(np.array(["a", "b", "c"]))}
PICKLED, BINARY = (cifar_files(*pictures(6, (32, 32, 3)), binary=binary, hundred=True) for binary in (False, True))
TABLE = b'Title\npath;label;split\nimg/0.png;cat;train\n"img\\1.png";2.0;train\nimg/2.png;cat;test\n'

# The files to damage, and how they are packed afterwards, so that a checksum does not hide the damage
CASES = {
    "idx": (IDX, dict),
    "idx.gz": ({f"{name}.gz": gzip.compress(content, mtime=0) for name, content in IDX.items()}, dict),
    "cifar pickles": (PICKLED, dict),
    "cifar binary": (BINARY, dict),
    "cifar archive": (tarred(PICKLED), dict),
    "csv": ({"data.csv": TABLE}, dict),
    "npz": (zipped(ARRAYS), dict),
    "npz members": (ARRAYS, zipped),
    "parquet": ({"data.parquet": parquet(X, Y)}, dict),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_damaged_files_raise_only_keyfold_errors(tmp_path, case):
    files, pack = CASES[case]
    for row in range(3):
        put(tmp_path / f"img/{row}.png", encode(X[row]))

    def load(changes):
        paths = [put(tmp_path / name, content) for name, content in pack(files | changes).items()]
        return load_data(paths[0] if len(paths) == 1 else tmp_path)

    assert len(load({}).train)
    rng, refused = random.Random(case), 0
    for _ in range(ROUNDS):
        name = rng.choice(sorted(files))
        try:
            data = load({name: mutate(files[name], rng)})
        except KeyfoldError:
            refused += 1
        else:
            assert all(0 <= label < len(data.classes) for label in data.train.labels)
    assert refused > ROUNDS // 4
