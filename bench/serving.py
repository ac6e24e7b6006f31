"""The server's throughput against a plain handler (needs wrk), its soak under mixed requests, and its audit.

python -m bench.serving throughput
python -m bench.serving soak
python -m bench.serving audit
"""

import gc
import re
import subprocess
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median

import torch
import typer
from fastapi import FastAPI, UploadFile

import keyfold as kf
from bench.common import print_table
from keyfold.models.protocol import METADATA, PREDICT
from keyfold.serving.server import listen, server_for, url_of
from tests.rigs.faults import Child, answering, figures, serve, succeed
from tests.rigs.traffic import FORM, Mix, client_for, encoded, form, metric

CLIENTS = 32
WRK_SCRIPT = f"""
wrk.method = "POST"
wrk.body = io.open("body", "rb"):read("*a")
wrk.headers["Content-Type"] = "{FORM["Content-Type"]}"
function done(_, latency) print(latency:percentile(50), latency:percentile(99)) end
"""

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
    gc.freeze()  # As `keyfold serve` does, so that only the handlers differ.
    print(url_of(listener), flush=True)
    server_for(plain).run([listener])


def load(folder, url, clients, seconds):
    """Return the requests a second that wrk gets, and their median and 99th percentile latencies in milliseconds."""
    command = ["wrk", "-t1", f"-c{clients}", f"-d{seconds}s", "--timeout", "10s", "-s", "post.lua", url + PREDICT]
    text = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in text and "Socket errors" not in text, text
    with client_for(url) as client:  # What wrk left in the queue must not run into the next server's turn.
        client.post(PREDICT, content=(folder / "body").read_bytes(), headers=FORM).raise_for_status()
    return float(re.search(r"Requests/sec:\s+(\S+)", text)[1]), *(int(us) / 1000 for us in text.split()[-2:])


@app.command()
def throughput(seconds: int = 3, rounds: int = 3):
    """One 28×28 PNG a request, to `keyfold serve` and to four kinds of plain handler in turn. Medians of the rounds."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as servers:
        folder, cases = Path(name), {}
        (folder / "body").write_bytes(form(encoded(saved_model(folder)[1][0])))
        (folder / "post.lua").write_text(WRK_SCRIPT)
        for kind, threads in product(("def", "async def"), (1, 2)):
            _, url = servers.enter_context(answering(Child(folder, serve_plainly, kind == "async def", threads)))
            cases[f"plain `{kind}`, threads: {threads}", CLIENTS] = url
        # The limiter runs, with a rate that is never reached.
        _, url = servers.enter_context(serve(folder, "model --device cpu --rate-limit 1000000"))
        cases |= {("`keyfold serve`", clients): url for clients in (CLIENTS, 1)}
        runs = [
            {case: load(folder, url, case[1], duration) for case, url in cases.items()}
            for duration in (1, *[seconds] * rounds)
        ][1:]  # The first round warms the servers up.
    print_table(
        ["server", "clients", "requests a second", "median ms", "99th percentile ms"],
        [[*case, *(f"{median(run[case][part] for run in runs):,.0f}" for part in range(3))] for case in cases],
    )
    gains = [
        run["`keyfold serve`", CLIENTS][0] / max(rate for (kind, _), (rate, *_) in run.items() if "plain" in kind)
        for run in runs
    ]
    print(f"{median(gains):.2f} times the best plain handler ({min(gains):.2f} to {max(gains):.2f} by round)")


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


@app.command()
def audit(limit: int = 20, rate_limit: int = 40):
    """Run the label-only attacker on a bundle, and on its server with and without a rate limit."""
    command = f"sample --threat linf:0.1 --attackers label_queries --effort quick --limit {limit} --device cpu"
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []

        def audited(model, out):
            succeed(folder, f"audit {model} {command} --out {out}")
            report = figures(folder / out / "report.json")
            return f"{report['clean_accuracy']:.0%}", f"{report['robust_accuracy']['label_queries']:.0%}"

        succeed(folder, "train sample --recipe kda --channels 1 --epochs 1 --seed 1 --device cpu")
        rows.append(["the bundle", *audited("model", "bundle"), "", ""])
        for rate in (0, rate_limit):
            with serve(folder, f"model --device cpu --rate-limit {rate}") as (_, url), client_for(url) as client:
                accuracies = audited(url, f"rate-{rate}")
                counts = metric(client, "keyfold_images_total"), metric(client, "keyfold_requests_total", status="429")
            rows.append([f"its server, `--rate-limit {rate}`", *accuracies, *(f"{count:,.0f}" for count in counts)])
    print_table(["audited", "clean", "`label_queries`", "images sent", "replies of 429"], rows)
    raise typer.Exit(rows[1][1:4] != rows[2][1:4] or rows[2][4] == "0")


if __name__ == "__main__":
    app()
