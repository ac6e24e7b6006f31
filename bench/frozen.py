"""Trains a small robust network, and stores it with AutoAttack's outcome on each image, for the audit's tests.

python -m bench.frozen
"""

import json
from pathlib import Path

import safetensors.torch

import keyfold as kf
from bench.audit import survive_autoattack
from bench.common import UNTONED
from keyfold.support.checkpoints import packed
from keyfold.threats import parse_threat

FOLDER = Path(__file__).parents[1] / "tests/fixtures/autoattack"
THREATS, IMAGES = ("linf:0.1", "l2:1"), 100


def main():
    data = kf.load_data("sample")
    network = kf.train(data, UNTONED, arch="tiny", threat=THREATS[0], epochs=6, seed=0, device="cpu").members[0].network
    stored = packed({name: value.half() for name, value in network.state_dict().items()})
    network.load_state_dict(safetensors.torch.load(stored))
    images, labels = data.test[:IMAGES]
    marks = {one: survive_autoattack(network, images / 255, labels, parse_threat(one)).tolist() for one in THREATS}
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "tiny.safetensors").write_bytes(stored)
    survivors = {threat: "".join(str(int(mark)) for mark in row) for threat, row in marks.items()}
    (FOLDER / "survivors.json").write_text(json.dumps(survivors, indent=1) + "\n")


if __name__ == "__main__":
    main()
