import copy
import json
import random
import sys
from contextlib import suppress

import pytest
import torch
from rigs import hostile
from rigs.faults import Child
from rigs.models import KEY, noise, untrained
from rigs.traffic import mutated

import keyfold as kf
from keyfold.defence import Channel, Layout, Selection, filters, scramblers, transforms
from keyfold.training.recipe import Diverse

ODD_VALUES = (None, True, -1, 0, 1, 2**64, 1e308, float("nan"), "", "../x", "\0", "\ud800", [], [[]], {}, {"self": 1})


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_hostile_bundles_are_refused_for_the_right_reason_under_a_memory_cap(tmp_path):
    bundles = [hostile.make(name, tmp_path / str(number)) for number, name in enumerate(hostile.CASES)]
    child = Child(tmp_path, hostile.print_refusals, bundles, more_memory=512 << 20).wait()
    assert child.status == 0, child.output
    for (name, (_, reason)), line in zip(hostile.CASES.items(), child.output.splitlines(), strict=True):
        assert reason in json.loads(line) and len(line) < 600, name
    assert not (tmp_path / "sprung").exists()


@pytest.fixture
def model(tmp_path):
    channel = Channel(transform=transforms.Projection(), scrambler=scramblers.SecretBands())
    model = untrained(Layout(filter=filters.Autoencoder(), channels=(channel,), selection=Selection(count=1)))
    model.recipe = model.recipe.but(examples=Diverse())
    kf.save(model, tmp_path / "model")
    KEY.save(tmp_path / "model.key")
    return model


@pytest.mark.parametrize("name", ["model/manifest.json", "model/weights-*", "model.key"])
def test_random_damage_gives_an_error_or_the_same_model(model, tmp_path, name):
    file, chance, images = next(tmp_path.glob(name)), random.Random(0), noise(2)
    whole = file.read_bytes()
    for _ in range(60 if "weights" in name else 300):
        file.write_bytes(mutated(whole[:3000], chance) + whole[3000:])
        with suppress(kf.KeyfoldError):
            loaded = kf.load(tmp_path / "model")
            assert torch.equal(loaded(images), model(images)) and loaded.classes == model.classes


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, child in children:
        yield (*path, name)
        yield from places(child, (*path, name))


def test_any_value_in_any_field_gives_an_error_or_a_working_model(model, tmp_path):
    bundle, chance, refused = tmp_path / "model", random.Random(0), 0
    good = hostile.fields_of(bundle)
    for *parents, last in places(good):
        for value in chance.sample(ODD_VALUES, 4):
            place = fields = copy.deepcopy(good)
            for parent in parents:
                place = place[parent]
            place[last] = value
            hostile.write_fields(bundle, fields)
            try:
                loaded = kf.load(bundle)
            except kf.KeyfoldError:
                refused += 1
            else:
                assert loaded(noise(2, loaded.shape)).isfinite().all()
    assert refused > 200
