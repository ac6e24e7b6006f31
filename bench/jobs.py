"""Runs independent measurements, several at once if asked, and keeps each result as a line of JSON."""

import json
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch


def add_options(parser, out):
    parser.add_argument("--fashion", default="fashion-mnist", help="Fashion-MNIST, as keyfold's DATA")
    parser.add_argument("--mnist", default="mnist")
    parser.add_argument("--cifar", default="cifar10")
    parser.add_argument("--flowers", default="flower_photos", help="the folder of TensorFlow's flower photographs")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=1, help="with more than one, times mean nothing")
    parser.add_argument("--out", type=Path, default=Path("bench/.cache") / out, help="results that are here are kept")


def _alone(measure, name, options):
    torch.set_num_threads(1)
    return measure(name, options)


def run_all(measure, names, options):
    """Return `measure(name, options)` for each name, measuring only those that `options.out` lacks."""
    options.out.parent.mkdir(parents=True, exist_ok=True)
    lines = options.out.read_text().splitlines() if options.out.exists() else []
    results = {row["name"]: row for row in map(json.loads, lines)}
    missing = [name for name in names if name not in results]

    def keep(name, result):
        try:
            results[name] = {"name": name} | result()
        except Exception:  # one failure must not cost the other measurements
            traceback.print_exc()
            return
        with options.out.open("a") as file:
            print(json.dumps(results[name]), file=file)

    if options.processes == 1:
        for name in missing:
            keep(name, lambda name=name: measure(name, options))
    else:
        with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
            futures = {pool.submit(_alone, measure, name, options): name for name in missing}
            for future in as_completed(futures):
                keep(futures[future], future.result)
    return [results[name] for name in names if name in results]
