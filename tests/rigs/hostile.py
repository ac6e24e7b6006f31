"""Bundles that an attacker made, with every checksum put right."""

import hashlib
import json
import os
import pickle
from pathlib import Path

import safetensors.torch
import torch

import keyfold as kf
from keyfold.models.manifest import checksum_of

from .models import KEY, untrained


def weights_of(bundle):
    return next(bundle.glob("weights-*"))


def fields_of(bundle):
    fields = json.loads((bundle / "manifest.json").read_bytes())
    del fields["checksum"]
    return fields


def write_fields(bundle, fields):
    (bundle / "manifest.json").write_text(json.dumps(fields | {"checksum": checksum_of(fields)}))


def forge(bundle, **changes):
    """Change fields of the manifest. In a name, `__` goes down a level."""
    fields = fields_of(bundle)
    for name, value in changes.items():
        *parents, last = name.split("__")
        place = fields
        for parent in parents:
            place = place[parent]
        place[last] = value
    write_fields(bundle, fields)


def replace_weights(bundle, content):
    digest = hashlib.sha256(content).hexdigest()
    weights_of(bundle).unlink()
    (bundle / f"weights-{digest[:16]}.safetensors").write_bytes(content)
    forge(bundle, weights_sha256=digest, weights_bytes=len(content))


class _Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def _swap(file, make):
    make(file.rename(file.parent.parent / "outside"), file)


def _sparse(bundle, size, **changes):
    os.truncate(weights_of(bundle), size)
    forge(bundle, weights_bytes=size, **changes)


def _other_types(bundle):
    tensors = safetensors.torch.load(weights_of(bundle).read_bytes())
    changed = {name: value.view(torch.int32) if value.is_floating_point() else value for name, value in tensors.items()}
    replace_weights(bundle, safetensors.torch.save(changed))


def _header(bundle, length):
    replace_weights(bundle, length.to_bytes(8, "little") + weights_of(bundle).read_bytes()[8:])


_FLIPS = {"scrambler": {"kind": "flips"}}
_MANY_ATTACKS = {"kind": "diverse", "attacks": [{"method": "cw"}] * 300_000}

# Each is a way to spoil a good bundle, and words from the refusal that it must get.
CASES = {
    "a path as the digest": (lambda b: forge(b, weights_sha256="../" * 21 + "x"), "weights_sha256"),
    "a path in a new field": (lambda b: forge(b, weights="../outside"), "Extra inputs"),
    "weights that link outside": (lambda b: _swap(weights_of(b), os.symlink), "not a plain file"),
    "a manifest that links outside": (lambda b: _swap(b / "manifest.json", os.symlink), "not a plain file"),
    "a pipe as the weights": (lambda b: _swap(weights_of(b), lambda _, name: os.mkfifo(name)), "not a plain file"),
    "a pickle as the weights": (lambda b: replace_weights(b, pickle.dumps(_Trap())), "do not fit"),
    "a padded pickle": (lambda b: replace_weights(b, pickle.dumps(_Trap()) + bytes(1 << 20)), "not a safetensors"),
    "code as the network": (lambda b: forge(b, recipe__arch="os:abort"), "not built in"),
    "code as a channel's network": (lambda b: forge(b, recipe__layout__channels=[{"arch": "os:abort"}]), "no network"),
    "code as the filter": (
        lambda b: forge(b, recipe__layout__filter={"kind": "custom", "function": "os.abort"}),
        "callable",
    ),
    "a manifest of 4 GB": (lambda b: os.truncate(b / "manifest.json", 4 << 30), "larger than it can be"),
    "endless nesting": (lambda b: (b / "manifest.json").write_text("[" * 1_000_000), "not a keyfold manifest"),
    "300,000 attacks": (lambda b: forge(b, recipe__examples=_MANY_ATTACKS), "more than any model"),
    "a million threats": (lambda b: forge(b, recipe__threats=["l0:1"] * 1_000_000), "more than any model"),
    "a million wrong classes": (lambda b: forge(b, classes=[0] * 1_000_000), "more than any model"),
    "weights of 15 GB": (lambda b: _sparse(b, 15 << 30), "do not fit"),
    "a trillion hashes": (lambda b: _sparse(b, 15 << 30, images=10**12), "images"),
    "a header of an exabyte": (lambda b: _header(b, 1 << 60), "not a safetensors"),
    "integers as weights": (_other_types, "do not fit"),
    "a billion pixels a side": (lambda b: forge(b, preprocessing__height=10**9), "height"),
    "masks of 4,096 pixels a side": (lambda b: forge(b, preprocessing__height=4096), "pixels a side"),
    "a billion networks": (lambda b: forge(b, recipe__layout__channels=[{"classifiers": 10**9}]), "classifiers"),
    "256 large networks": (
        lambda b: forge(b, recipe__arch="dat-cifar", recipe__layout__channels=[_FLIPS] * 256),
        "do not fit",
    ),
    "a dense layer of 100 GB": (
        lambda b: forge(
            b,
            recipe__arch="carlini-cifar",
            recipe__layout={},
            preprocessing={"channels": 64, "height": 4096, "width": 4096},
        ),
        "do not fit",
    ),
    "100,000 classes": (lambda b: forge(b, classes=list(map(str, range(100_000)))), "do not fit"),
}


def make(name, folder):
    """Write the hostile bundle `name` in `folder`, and return its path."""
    kf.save(untrained(), bundle := Path(folder, "model"))
    CASES[name][0](bundle)
    return bundle


def refusal(bundle):
    """Return why `bundle` does not load."""
    try:
        kf.load(bundle, KEY)
    except kf.KeyfoldError as error:
        return str(error)
    raise AssertionError(f"{bundle} was loaded")


def print_refusals(bundles):
    for bundle in bundles:
        print(json.dumps(refusal(bundle)))
