import json
from pathlib import Path

import pytest
import torch

import keyfold as kf

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(("version", "name"), [("v1", "kda"), ("v1", "blocks"), ("v2", "toned")])
def test_a_released_bundle_and_key_still_give_their_predictions(version, name):
    home = FIXTURES / version
    expected = json.loads((home / "expected.json").read_text())
    images = torch.tensor(expected["images"], dtype=torch.uint8)
    labels, logits = kf.load(home / name, home / "public-test.key").predict(images)
    assert labels.tolist() == expected[name]["labels"]
    torch.testing.assert_close(logits, torch.tensor(expected[name]["logits"]), atol=1e-3, rtol=0)
