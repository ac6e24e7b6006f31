"""How fast JPEGs load, against torchvision's ImageFolder; the heap that large data needs; the command's start-up.

python -m bench.loading [speed|memory|startup] [--count N] [--scratch FOLDER]

`speed` needs torchvision. `memory` needs Linux, and 16 GB of disk while it runs.
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

import keyfold as kf
from keyfold.data import Data, Split, load_data

HEAP_LIMIT = 4_000_000_000
ROUNDS = 3
STARTS = 7


def write_jpegs(folder: Path, count: int, side: int) -> None:
    """Write `count` different JPEGs into ten class folders: windows on a smooth random texture with some grain."""
    rng = np.random.default_rng(0)
    coarse = Image.fromarray(rng.integers(0, 240, (256, 256, 3), np.uint8)).resize((2048, 2048))
    texture = Image.fromarray(np.asarray(coarse) + rng.integers(0, 16, (2048, 2048, 1), np.uint8))
    span = 2048 - side
    for number, place in enumerate(rng.choice(span * span, count, replace=False).tolist()):
        top, left = divmod(place, span)
        path = folder / f"class{number % 10}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        texture.crop((left, top, left + side, top + side)).save(path, quality=90)


def _splits(data: Data) -> tuple[Split, ...]:
    return data.train, data.val, data.test


def _image_folder(folder: Path) -> list[Split]:
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import PILToTensor

    loader = DataLoader(ImageFolder(folder, PILToTensor()), batch_size=500, num_workers=2)
    batches = [(images.clone(), labels.clone()) for images, labels in loader]
    return [Split(*map(torch.cat, zip(*batches, strict=True)))]


def _digest(splits: list[Split]) -> Tensor:
    return torch.cat([split.hashes ^ split.labels for split in splits]).sort().values


def _print_times(seconds: dict[str, list[float]]) -> None:
    for name, times in seconds.items():
        print(f"  {name:<28}{statistics.median(times):6.2f} s  ({min(times):.2f} to {max(times):.2f})")


def speed(scratch: Path, count: int) -> None:
    """Time the loading of 32×32 JPEGs into uint8 tensors. The files are in the system's page cache for both."""
    import torchvision  # noqa: F401  (so that its import is not timed)

    write_jpegs(folder := scratch / "small", count, 32)
    loaders: dict[str, Callable[[], list[Split]]] = {
        "ImageFolder, two workers": lambda: _image_folder(folder),
        "keyfold, empty cache": lambda: list(_splits(load_data(folder))),
        "keyfold, again": lambda: list(_splits(load_data(folder))),
    }
    seconds: dict[str, list[float]] = {name: [] for name in loaders}
    digests = []
    for _ in range(ROUNDS):
        shutil.rmtree(scratch / "cache", ignore_errors=True)
        for name, load in loaders.items():
            start = time.perf_counter()
            splits = load()
            seconds[name].append(time.perf_counter() - start)
            digests.append(_digest(splits))
    if not all(torch.equal(digest, digests[0]) for digest in digests):
        raise SystemExit("the loaders disagree on pixels or labels")
    print(f"{count:,} JPEGs of 32×32, the same pixels and labels from each loader; median and range of {ROUNDS} runs")
    _print_times(seconds)


def _heap_bytes() -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) * 1024


def _load_under_limit(folder: Path) -> str:
    resource.setrlimit(resource.RLIMIT_DATA, (HEAP_LIMIT, HEAP_LIMIT))
    before = peak = _heap_bytes()

    def watch() -> None:
        nonlocal peak
        while True:
            peak = max(peak, _heap_bytes())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    splits = _splits(load_data(folder))
    batches = (split[rows] for split in splits for rows in torch.randperm(len(split)).split(128))
    count = sum(len(batch.images / 255) for batch in batches)
    size = sum(split.images.nbytes for split in splits)
    return (
        f"{count:,} JPEGs of 224×224 ({size / 1e9:.1f} GB of pixels) loaded and read in shuffled batches, "
        f"with the heap limited to {HEAP_LIMIT / 1e9:.0f} GB\n"
        f"  peak heap {peak / 1e9:.2f} GB, of which {before / 1e9:.2f} GB before loading"
    )


def memory(scratch: Path, count: int) -> None:
    """Load 224×224 JPEGs in a process whose heap is capped, and sample how much of it is used."""
    needed = count * 224 * 224 * 3 * 2.15
    if shutil.disk_usage(scratch).free < needed:
        raise SystemExit(f"this needs {needed / 1e9:.0f} GB free in {scratch.parent}; choose another --scratch")
    write_jpegs(folder := scratch / "large", count, 224)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(_load_under_limit, folder).result())


def startup(scratch: Path) -> None:
    """Time whole processes in turn. `predict` opens a bundle of three keyed channels and classifies one JPEG."""
    write_jpegs(folder := scratch / "photos", 100, 32)
    kf.save(kf.train(folder, "kda", epochs=1, device="cpu", allow_chance=True), bundle := scratch / "model")
    keyfold = Path(sys.executable).with_name("keyfold")
    commands: dict[str, list[str | Path]] = {
        "keyfold --help": [keyfold, "--help"],
        'python -c "import torch"': [sys.executable, "-c", "import torch"],
        "keyfold predict, one image": [keyfold, "predict", bundle, folder / "class0" / "0.jpg", "--device", "cpu"],
    }
    # An installed package has its bytecode. A checkout gets it in the first round, which is not counted.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(1 + STARTS):
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
            seconds[name].append(time.perf_counter() - start)
    print(f"From start to exit; median and range of {STARTS} runs")
    _print_times({name: times[1:] for name, times in seconds.items()})


def main() -> None:
    """Run the chosen benchmarks in a folder that is deleted afterwards."""
    benchmarks: dict[str, Callable[[Path], None]] = {
        "speed": lambda scratch: speed(scratch, options.count),
        "memory": lambda scratch: memory(scratch, options.count),
        "startup": startup,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=benchmarks)
    parser.add_argument("--count", type=int, default=50_000)
    parser.add_argument("--scratch", type=Path)
    options = parser.parse_args()
    for name in [options.only] if options.only else benchmarks:
        with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
            os.environ["KEYFOLD_CACHE"] = str(Path(scratch) / "cache")
            benchmarks[name](Path(scratch))


if __name__ == "__main__":
    main()
