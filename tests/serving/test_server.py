import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from rigs.models import KEY, linear, noise, untrained
from rigs.traffic import FORM, Mix, claiming_to_be, encoded, form, metric, post_pixels, serving

from keyfold.defence import Layout
from keyfold.models.protocol import METADATA, PREDICT
from keyfold.serving.app import create_app
from keyfold.serving.server import listen, server_for
from keyfold.support.errors import SettingError

MODEL = untrained(arch=linear)
IMAGES = noise(40)
LABELS = MODEL.predict(IMAGES).labels.tolist()
PNG = encoded(IMAGES[0])
TOKEN = "0123456789abcdef"


def indices(reply):
    return [prediction["index"] for prediction in reply.json()["predictions"]]


@pytest.fixture(scope="module")
def client():
    with serving(MODEL, max_images=50, max_bytes=100_000, max_pixels=50_000) as client:
        yield client


def test_files_get_their_labels_in_order_and_nothing_else(client):
    assert len(set(LABELS)) > 1
    files = [(f"field{row % 3}", (f"{row}.png", encoded(image))) for row, image in enumerate(IMAGES)]
    assert client.post(PREDICT, files=files).json()["predictions"] == [
        {"label": f"class {label}", "index": label, "rejected": False} for label in LABELS
    ]
    assert indices(post_pixels(client, IMAGES)) == LABELS
    assert indices(client.post(PREDICT + "?scores=true", content=PNG)) == LABELS[:1]
    assert "scores" not in client.post(PREDICT + "?scores=true", content=PNG).text


def test_a_photo_is_prepared_as_for_predict(client):
    photos = [encoded(image, "JPEG") for image in noise(4, (3, 150, 130))]
    expected = MODEL.predict(torch.stack([MODEL.preprocessing.decode(photo) for photo in photos])).labels.tolist()
    assert [indices(client.post(PREDICT, content=photo))[0] for photo in photos] == expected


def test_rejections_are_shown_and_counted():
    model = untrained(Layout.kda(3, reject=0.1), linear)
    model.threshold.copy_(model.support(IMAGES).detach().quantile(0.5))
    expected = [None if label < 0 else label for label in model.predict(IMAGES).labels.tolist()]
    with serving(model) as client:
        reply = post_pixels(client, IMAGES)
        assert indices(reply) == expected
        assert {"label": None, "index": None, "rejected": True} in reply.json()["predictions"]
        assert metric(client, "keyfold_rejections_total") == 20
        assert metric(client, "keyfold_images_total") == 40
        assert metric(client, "keyfold_requests_total", status="200") == 1


def test_the_other_routes_describe_the_server_and_keep_the_secret(client):
    assert client.get("/health").json() == {"status": "ok"}
    assert client.get(METADATA).json()["classes"] == list(MODEL.classes)
    assert (
        "multipart/form-data" in client.get("/openapi.json").json()["paths"][PREDICT]["post"]["requestBody"]["content"]
    )
    for route in (METADATA, "/metrics", "/openapi.json", "/docs"):
        text = client.get(route).raise_for_status().text
        assert not any(secret in text for secret in (KEY.check, bytes(range(32)).hex(), "flips"))


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        (b"", 400, "malformed"),
        (form(), 400, "no image|malformed"),
        (form(PNG)[:-8], 400, "cut short"),
        (form(PNG, b"<html>"), 400, "image 2: a web page"),
        (form(PNG, b""), 400, "image 2: the file is empty"),
        (form(*[PNG] * 51), 413, "50 images"),
        (form(bytes(100_000)), 413, "100,000 bytes"),
        (form(claiming_to_be(60_000, PNG)), 413, "50,000 pixels"),
        (form(*[encoded(torch.zeros(1, 150, 150, dtype=torch.uint8))] * 3), 413, "image 3 takes the request over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_are_refused_with_the_reason(client, body, status, reason):
    reply = client.post(PREDICT, content=body, headers=FORM)
    assert reply.status_code == status
    assert any(part in reply.json()["detail"] for part in reason.split("|"))


def test_a_body_of_unstated_length_is_limited_too(client):
    assert client.post(PREDICT, content=iter([bytes(60_000)] * 2)).status_code == 413


def first_reply_to(client, text):
    with socket.create_connection((client.base_url.host, client.base_url.port), 30) as connection:
        connection.sendall(f"POST {PREDICT} HTTP/1.1\r\nHost: localhost\r\n{text}".encode())
        return int(connection.recv(4096).split()[1])


def test_an_absurd_or_stalled_upload_is_not_waited_for():
    with serving(MODEL, upload_seconds=0.05) as client:
        assert first_reply_to(client, "Content-Length: 1000000000000\r\n\r\n") == 413
        assert first_reply_to(client, "Content-Length: 100\r\n\r\nsome") == 408
        assert first_reply_to(client, "Endless: " + "a" * 66_000) == 400


def test_mixed_traffic_gets_no_500_and_no_answer_meant_for_another():
    with serving(MODEL, scores=True, max_images=20, max_bytes=50_000) as client:
        outcomes = Mix(MODEL, IMAGES, client.get(METADATA).json()).send(client.base_url, range(400), clients=16)
        assert set(outcomes) == {"200", "400", "413"}
        assert metric(client, "keyfold_queue_images") == 0


def wait_for_queue(client, images):
    while metric(client, "keyfold_queue_images") != images:
        pass


@contextmanager
def held_server(**limits):
    """Yield a client, a way to post in the background, the event that lets the model go on, and its batch sizes."""
    entered, gate, passes = threading.Event(), threading.Event(), []

    def hold(images):
        passes.append(len(images))
        entered.set()
        assert gate.wait(60)
        if not images.flatten(1).any(1).all():
            raise ValueError("the user's filter cannot take a black image")
        return images

    with serving(untrained(Layout(filter=hold), linear), **limits) as client, ThreadPoolExecutor(8) as pool:
        try:
            pool.submit(post_pixels, client, IMAGES[:1])
            assert entered.wait(60)
            yield client, lambda images: pool.submit(post_pixels, client, images), gate, passes
        finally:
            gate.set()


def test_waiting_requests_share_a_pass_and_a_full_queue_says_so_at_once():
    with held_server(max_queue=11) as (client, post, gate, passes):
        waiting = [post(IMAGES[row : row + 2]) for row in range(5)]
        wait_for_queue(client, 11)  # The event loop answers while the model is busy.
        refused = post_pixels(client, IMAGES[:1])
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        gate.set()
        assert [len(indices(reply.result())) for reply in waiting] == [2] * 5
        assert passes == [1, 10]
        assert post_pixels(client, IMAGES[:11]).status_code == 200


def test_an_image_that_breaks_the_model_fails_only_its_own_request():
    with held_server() as (client, post, gate, _):
        waiting = [post(images) for images in (IMAGES[:1], IMAGES[:1] * 0, IMAGES[:1])]
        wait_for_queue(client, 4)
        gate.set()
        assert [reply.result().status_code for reply in waiting] == [200, 500, 200]
        assert "black" not in waiting[1].result().text


def test_the_rate_limit_counts_images_and_no_header_escapes_it():
    with serving(MODEL, rate_limit=0.5) as client:
        assert client.get(METADATA).json()["max_images"] == 5
        replies = [post_pixels(client, IMAGES[:5], **{"X-Forwarded-For": f"192.0.2.{n}"}) for n in range(2)]
        assert [reply.status_code for reply in replies] == [200, 429]
        assert 1 <= int(replies[1].headers["Retry-After"]) <= 10


def test_a_trusted_proxy_names_the_clients():
    with serving(MODEL, rate_limit=0.5, proxies=["127.0.0.1"]) as client:
        chains = ("192.0.2.1", "192.0.2.2", "192.0.2.99, 192.0.2.1")
        replies = [post_pixels(client, IMAGES[:5], **{"X-Forwarded-For": chain}) for chain in chains]
        assert [reply.status_code for reply in replies] == [200, 200, 429]
    with pytest.raises(SettingError, match="IP address"):
        server_for(None, ["*"])


def test_a_token_guards_all_but_health_and_documentation():
    with serving(MODEL, token=TOKEN) as client:
        for given in ("", "Bearer", "Bearer wrong", f"Basic {TOKEN}", f"Bearer {TOKEN}0", b"Bearer \xff"):
            assert post_pixels(client, IMAGES, Authorization=given).status_code == 401
        statuses = [client.get(route).status_code for route in (METADATA, "/metrics", "/health", "/openapi.json")]
        assert statuses == [401, 401, 200, 200]
        assert indices(post_pixels(client, IMAGES, Authorization=f"Bearer {TOKEN}", Host="model.example")) == LABELS
    with pytest.raises(SettingError, match="16 characters"):
        create_app(MODEL, token="short")


def test_without_a_token_only_loopback_names_are_answered(client):
    hosts = ("localhost:8000", "[::1]:1", "model.example", "127.0.0.1.example", "[")
    assert [post_pixels(client, IMAGES[:1], Host=host).status_code for host in hosts] == [200, 200, 403, 403, 403]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "model.example"])
def test_no_socket_opens_beyond_loopback_without_a_token(host, monkeypatch):
    monkeypatch.delattr(socket, "create_server")
    with pytest.raises(SettingError, match="needs a token"):
        listen(host, 0, has_token=False)


def test_a_port_in_use_is_a_clear_error(client):
    with pytest.raises(SettingError, match="in use"):
        listen("127.0.0.1", client.base_url.port, has_token=False)


def test_a_randomised_model_cannot_be_predicted_from_the_global_seed():
    with serving(untrained(Layout.kda(1, noise=0.1), linear), scores=True) as client:
        replies = []
        for _ in range(2):
            torch.manual_seed(0)
            replies.append(post_pixels(client, IMAGES[:1]).json())
        assert replies[0] != replies[1]
