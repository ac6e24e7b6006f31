import pickle
from types import SimpleNamespace

import httpx
import pytest
import torch
from rigs.models import linear, noise, untrained
from rigs.traffic import metric, serving

from keyfold.defence import Layout
from keyfold.models import remote
from keyfold.models.opening import open_model
from keyfold.support.errors import DataError, KeyfoldError, ModelError

MODEL = untrained(arch=linear, crop_fraction=0.75)
IMAGES = noise(25)
TOKEN = "0123456789abcdef"


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The pauses that the client asks for, which it is spared."""
    monkeypatch.delenv("KEYFOLD_TOKEN", raising=False)
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=(taken := []).append))
    return taken


def test_the_served_model_answers_as_the_local_one_does_on_8_bit_images():
    with serving(MODEL, max_images=10) as client:
        opened = open_model(str(client.base_url))
        labels, scores = opened.model.respond((IMAGES / 255 + 0.001).clamp(max=1))
        assert metric(client, "keyfold_requests_total", status="200") == 3
        with pytest.raises(DataError, match="1×12×12"):
            opened.model.respond(torch.zeros(1, 1, 6, 24))
    assert torch.equal(labels, MODEL.predict(IMAGES).labels)
    assert (
        scores is None
        and opened.model.gradient_paths(None) == {}
        and opened.model.eight_bit
        and not opened.model.randomised
    )
    assert (opened.classes, opened.preprocessing) == (MODEL.classes, MODEL.preprocessing)


def test_scores_arrive_where_the_server_shows_them_and_a_copy_holds_no_token(monkeypatch):
    with serving(MODEL, scores=True, token=TOKEN) as client:
        with pytest.raises(ModelError, match="KEYFOLD_TOKEN"):
            open_model(str(client.base_url))
        monkeypatch.setenv("KEYFOLD_TOKEN", TOKEN)
        copy = pickle.dumps(open_model(str(client.base_url)).model)
        assert TOKEN.encode() not in copy
        torch.testing.assert_close(pickle.loads(copy)(IMAGES / 255), MODEL(IMAGES), atol=1e-4, rtol=0)


def test_identity_follows_the_model_and_randomness_is_announced():
    seen = []
    for model in (untrained(), untrained(), untrained(seed=1), untrained(Layout.kda(3, noise=0.1)), MODEL, MODEL):
        with serving(model) as client:
            seen.append(open_model(str(client.base_url)).model)
    # A user's own network is code, which may differ after a restart.
    assert seen[0].identity == seen[1].identity and len({victim.identity for victim in seen}) == 5
    assert [victim.randomised for victim in seen[2:4]] == [False, True]


def scripted(*replies):
    """Return a victim whose next queries get `replies`, of which a dict is merged into a good one."""
    offer = {"model": "m", "classes": ["a", "b"], "preprocessing": MODEL.preprocessing.model_dump(), "scores": False}
    offer |= {"randomised": False, "max_images": 9, "max_bytes": 9999, "max_pixels": 1, "rate_limit": 0}
    good = {"model": "m", "predictions": [{"label": None, "index": None, "rejected": True}]}
    queue = [httpx.Response(200, json=offer), *replies]

    def answer(_):
        reply = queue.pop(0)
        if isinstance(reply, Exception):
            raise reply
        return httpx.Response(200, json=good | reply) if isinstance(reply, dict) else reply

    class Scripted(remote.RemoteModel):
        _client = httpx.Client(transport=httpx.MockTransport(answer))

    return Scripted("http://127.0.0.1:1")


def test_retry_after_is_honoured_and_a_dropped_connection_is_tried_again(pauses):
    busy = [httpx.Response(429, headers={"Retry-After": "7"}), httpx.Response(503), httpx.ReadError("reset")]
    assert scripted(*busy, {}).respond(IMAGES[:1]).labels.tolist() == [-1]
    assert pauses == [7, 1, 0.1]


@pytest.mark.parametrize(
    ("replies", "reason"),
    [
        ([{"model": "another"}], "has changed"),
        ([{"predictions": []}], "do not match"),
        ([{"predictions": [{"label": "c", "index": 2, "rejected": False}]}], "do not match"),
        ([httpx.Response(200, text="<html>")], "not a keyfold server"),
        ([httpx.Response(500, text="oops")], "status 500"),
        ([httpx.Response(429, headers={"Retry-After": "9" * 400})], "more than an hour"),
        ([httpx.ConnectError("refused")] * 5, "cannot reach"),
    ],
)
def test_a_failed_query_is_an_error_and_never_a_label(replies, reason):
    with pytest.raises(ModelError, match=reason):
        scripted(*replies).respond(IMAGES[:1])


@pytest.mark.parametrize("url", ["http://", "http://me:hunter2@127.0.0.1:1", "http://127.0.0.1:port", "http://["])
def test_a_bad_address_is_refused_without_being_repeated(url):
    with pytest.raises(KeyfoldError, match="HOST:PORT") as error:
        open_model(url)
    assert "hunter2" not in str(error.value)
