import json
from pathlib import Path

import pytest
import torch

import keyfold as kf

V1 = Path(__file__).parents[1] / "fixtures/v1"


@pytest.mark.parametrize("name", ["kda", "blocks"])
def test_a_version_1_bundle_and_key_still_give_their_predictions(name):
    expected = json.loads((V1 / "expected.json").read_text())
    images = torch.tensor(expected["images"], dtype=torch.uint8)
    labels, logits = kf.load(V1 / name, V1 / "public-test.key").predict(images)
    assert labels.tolist() == expected[name]["labels"]
    torch.testing.assert_close(logits, torch.tensor(expected[name]["logits"]), atol=1e-3, rtol=0)
