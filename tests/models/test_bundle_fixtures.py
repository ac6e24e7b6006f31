import json
import runpy
from pathlib import Path

import pytest
import torch

import keyfold as kf

FIXTURES = Path(__file__).parents[1] / "fixtures"
OWN = runpy.run_path(FIXTURES / "own.py")
CODE = {"arch": OWN["network"], "filter": OWN["FILTER"]}


@pytest.mark.parametrize(("version", "name"), [("v1", "kda"), ("v1", "blocks"), ("v2", "toned"), ("v3", "own")])
def test_a_released_bundle_and_key_still_give_their_predictions(version, name):
    home = FIXTURES / version
    expected = json.loads((home / "expected.json").read_text())
    images = torch.tensor(expected["images"], dtype=torch.uint8)
    labels, logits = kf.load(home / name, home / "public-test.key", **(CODE if name == "own" else {})).predict(images)
    assert labels.tolist() == expected[name]["labels"]
    torch.testing.assert_close(logits, torch.tensor(expected[name]["logits"]), atol=1e-3, rtol=0)


def test_a_released_bundle_still_knows_its_code_and_its_start():
    bundle, key = FIXTURES / "v3/own", FIXTURES / "v3/public-test.key"
    assert kf.load(bundle, key, **CODE).missing_start()
    with pytest.raises(kf.KeyfoldError, match="code has changed"):
        kf.load(bundle, key, **CODE | {"filter": torch.square})
