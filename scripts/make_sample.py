"""Rebuild the packaged sample from Debian's `dataset-fashion-mnist`: python scripts/make_sample.py [FOLDER]."""

import gzip
import struct
import sys
from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "src" / "keyfold" / "data" / "sample"
COUNTS = {"train": 6000, "t10k": 1000}


def main(folder: Path) -> None:
    """Write the first images and labels of each split as gzipped IDX files, the same bytes on every run."""
    for split, count in COUNTS.items():
        for kind, header, row in (("images-idx3", 16, 28 * 28), ("labels-idx1", 8, 1)):
            name = f"{split}-{kind}-ubyte.gz"
            whole = gzip.decompress((folder / name).read_bytes())
            first = whole[:4] + struct.pack(">I", count) + whole[8 : header + count * row]
            (SAMPLE / name).write_bytes(gzip.compress(first, mtime=0))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist"))
