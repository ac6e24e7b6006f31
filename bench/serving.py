"""The server's throughput against a plain handler (needs wrk), and its soak under mixed requests.

python -m bench.serving throughput
python -m bench.serving soak
"""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
import typer
from fastapi import FastAPI, UploadFile

import keyfold as kf
from keyfold.models.protocol import METADATA, PREDICT
from keyfold.serving.server import listen, server_for, url_of
from tests.rigs.faults import Child, answering, serve
from tests.rigs.traffic import FORM, Mix, client_for, encoded, form, metric

CLIENTS = 32

app = typer.Typer(add_completion=False)


def saved_model(folder):
    """Save three compact KDA channels, briefly trained, and return them with some test images."""
    sample = kf.load_data("sample")
    model = kf.train(replace(sample, train=sample.train[:512]), "kda", arch="compact", epochs=1, device="cpu")
    kf.save(model, folder / "model")
    return model, sample.test.images[:256]


def serve_plainly(on_the_loop, threads):
    """The handler that one would write first: decode the upload, and call the same model once."""
    torch.set_num_threads(threads)
    model, plain = kf.load("model"), FastAPI()

    def predict(files: UploadFile):
        with torch.inference_mode():
            image = model.preprocessing.decode(files.file.read())
            return {"label": model.classes[int(model(image[None]).argmax())]}

    async def predict_on_the_loop(files: UploadFile):
        return predict(files)

    plain.post(PREDICT)(predict_on_the_loop if on_the_loop else predict)
    listener = listen("127.0.0.1", 0, has_token=False)
    print(url_of(listener), flush=True)
    server_for(plain).run([listener])


def load(folder, url, clients, seconds):
    """Return the requests a second that wrk gets, and their median and 99th percentile latencies."""
    for duration in (1, seconds):  # The first run warms the server up.
        command = ["wrk", "-t1", f"-c{clients}", f"-d{duration}s", "--latency", "-s", "post.lua", url + PREDICT]
        text = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in text and "Socket errors" not in text, text
    rate, median, tail = (re.search(rf"{name}\s+(\S+)\n", text)[1] for name in ("Requests/sec:", " 50%", " 99%"))
    return float(rate), median, tail


@app.command()
def throughput(seconds: int = 5):
    """One 28×28 PNG a request, to `keyfold serve` and to four kinds of plain handler."""
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), {}
        (folder / "body").write_bytes(form(encoded(saved_model(folder)[1][0])))
        (folder / "post.lua").write_text(
            'wrk.method = "POST"\nwrk.body = io.open("body", "rb"):read("*a")\n'
            f'wrk.headers["Content-Type"] = "{FORM["Content-Type"]}"\n'
        )
        for on_the_loop in (False, True):
            for threads in (1, 2):
                with answering(Child(folder, serve_plainly, on_the_loop, threads)) as (_, url):
                    kind = "async def" if on_the_loop else "def"
                    rows[f"plain {kind}, {threads} threads"] = load(folder, url, CLIENTS, seconds)
        best = max(rate for rate, *_ in rows.values())
        # The limiter runs, with a rate that is never reached.
        with serve(folder, "model --device cpu --rate-limit 1000000") as (_, url):
            rows["keyfold serve"] = load(folder, url, CLIENTS, seconds)
            rows["keyfold serve, one client"] = load(folder, url, 1, seconds)
    for name, (rate, median, tail) in rows.items():
        print(f"{name:28} {rate:6.0f} requests/s  median {median:>8}  99% {tail:>8}")
    print(f"{rows['keyfold serve'][0] / best:.2f} times the best plain handler, at {CLIENTS} clients")


@app.command()
def soak(requests: int = 20_000, rounds: int = 10):
    """Good and bad requests from 32 clients. Each good answer's scores are checked against the model's own."""
    with tempfile.TemporaryDirectory() as name:
        model, images = saved_model(Path(name))
        options = "model --device cpu --scores --rate-limit 1000000 --max-bytes 1000000"
        with serve(name, options) as (server, url), client_for(url) as client:
            mix, outcomes = Mix(model, images, client.get(METADATA).json()), Counter()
            for number in range(rounds):
                outcomes += mix.send(url, range(number, requests, rounds), CLIENTS)
                resident = metric(client, "process_resident_memory_bytes") / 2**20
                print(f"{outcomes.total():7,} requests  {resident:6.1f} MiB resident", flush=True)
    print(dict(sorted(outcomes.items())), f"and {len(server.output.splitlines())} lines of log")
    raise typer.Exit(set(outcomes) != {"200", "400", "413"} or server.status != 0)


if __name__ == "__main__":
    app()
