"""Servers on loopback, and good and bad requests for them."""

import io
import random
import struct
import threading
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from keyfold.models.protocol import PIXELS, PREDICT
from keyfold.serving.app import create_app
from keyfold.serving.limits import Limits
from keyfold.serving.server import listen, server_for, url_of

FORM = {"Content-Type": "multipart/form-data; boundary=BOUNDARY"}


def client_for(url, **options):
    # Loading certificates would take longer than most tests, and these servers speak plain HTTP.
    return httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60, **options)


@contextmanager
def serving(model, *, scores=False, token="", proxies=(), **limits):
    """Yield a client of a real server in a thread of this process. It has no rate limit unless one is given."""
    app = create_app(model, Limits(**{"rate_limit": 0} | limits), scores=scores, token=token)
    server = server_for(app, proxies)
    with listen("127.0.0.1", 0, has_token=False) as listener, client_for(url_of(listener)) as client:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            client.get("/health")
            yield client
        finally:
            server.should_exit = True
            thread.join()


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return sum(s.value for family in families for s in family.samples if s.name == name and s.labels == labels)


def encoded(image, format="PNG"):
    """Return a uint8 C×H×W image as a file."""
    file = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(file, format)
    return file.getvalue()


def form(*files):
    head = b'--BOUNDARY\r\nContent-Disposition: form-data; name="files"; filename="image.png"\r\n\r\n'
    return b"".join(head + file + b"\r\n" for file in files) + b"--BOUNDARY--\r\n"


def post_pixels(client, images, **headers):
    return client.post(PREDICT, content=images.numpy().tobytes(), headers={"Content-Type": PIXELS} | headers)


def claiming_to_be(side, png):
    """Return a small PNG file whose header promises `side` pixels a side."""
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def mutated(content, chance):
    """Return `content` with a few bytes changed, removed or repeated."""
    content = bytearray(content)
    for _ in range(chance.randint(1, 4)):
        start, length = chance.randrange(len(content) or 1), chance.randint(1, 8)
        options = (chance.randbytes(length), b"", content[start : start + length] * 2)
        content[start : start + length] = chance.choice(options)
    return bytes(content)


class Mix:
    """Good and bad requests for `images`, to a server that shows scores, which tell any two images apart."""

    def __init__(self, model, images, offer):
        self.images, self.offer = images, offer
        self.labels, self.scores = model.predict(images)
        assert torch.pdist(self.scores, p=torch.inf).min() > 0.002
        self.files = [encoded(image, ("PNG", "BMP", "TIFF")[row % 3]) for row, image in enumerate(images)]

    def request(self, chance):
        """Return a body, its headers, the statuses that are right for it, and the rows of its images if known."""
        rows = chance.choices(range(len(self.files)), k=chance.choice((1, 1, 2, 7)))
        files, png = [self.files[row] for row in rows], self.files[0]
        good = [
            lambda: (form(*files), FORM, {200}, rows),
            lambda: (files[0], {"Content-Type": "image/png"}, {200}, rows[:1]),
            lambda: (self.images[rows].numpy().tobytes(), {"Content-Type": PIXELS}, {200}, rows),
        ]
        bad = [
            lambda: (form(*files, b"<html>Sign in</html>"), FORM, {400}, None),
            lambda: (form(*files)[:-20], FORM, {400}, None),
            lambda: (form(png[:60]), FORM, {400}, None),
            lambda: (b"", FORM, {400}, None),
            lambda: (b"odd", {"Content-Type": PIXELS}, {400}, None),
            lambda: (form(claiming_to_be(30_000, png)), FORM, {413}, None),
            lambda: (form(*[b"x"] * (self.offer["max_images"] + 1)), FORM, {413}, None),
            lambda: (bytes(self.offer["max_bytes"] + 1), FORM, {413}, None),
            lambda: (mutated(form(*files), chance), FORM, {200, 400, 413}, None),
            lambda: (mutated(files[0][:120], chance) + files[0][120:], {}, {200, 400, 413}, None),
            lambda: (form(*files), {"Content-Type": chance.randbytes(9).hex() + "; =\"\\;*='%"}, {400}, None),
        ]
        return chance.choice(chance.choice((good, bad)))()

    def outcome(self, client, seed):
        body, headers, statuses, rows = self.request(random.Random(seed))
        reply = client.post(PREDICT, content=body, headers=headers)
        if reply.status_code not in statuses:
            return f"unexpected {reply.status_code}"
        if rows:
            answers = reply.json()["predictions"]
            scores = torch.tensor([answer["scores"] for answer in answers])
            if len(answers) != len(rows) or not torch.allclose(scores, self.scores[rows], rtol=0, atol=0.001):
                return "wrong answer"
            if [answer["index"] for answer in answers] != self.labels[rows].tolist():
                return "wrong answer"
        return str(reply.status_code)

    def send(self, url, seeds, clients):
        """Send a request for each seed, from several clients at once, and count how they end."""

        def one_client(number):
            with client_for(url) as client:
                return Counter(self.outcome(client, seed) for seed in seeds[number::clients])

        with ThreadPoolExecutor(clients) as pool:
            return sum(pool.map(one_client, range(clients)), Counter())
