"""What a Ray cluster costs and gains, and what it survives. Both nodes are on this machine, with one core each.

python -m bench.scaling overhead
python -m bench.scaling kills
"""

from tests.rigs.cluster import two_nodes  # isort: skip

import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import typer

import keyfold as kf
from keyfold.models.identity import digest_of
from keyfold.workers import spread
from tests.rigs.faults import fingerprint, run, start, succeed, write_data
from tests.rigs.models import KEY

app = typer.Typer(add_completion=False)


@contextmanager
def timed(name):
    begun = time.perf_counter()
    yield
    print(f"{name:52} {time.perf_counter() - begun:6.2f} s", flush=True)


@app.command()
def overhead():
    """Train four channels and audit two shards, in this process and on the cluster."""
    sample = kf.load_data("sample")
    data = replace(sample, train=sample.train[:4000], test=sample.test[:1000])

    def work(where):
        with timed(f"{where}: train"):
            model = kf.train(data, "kda", channels=4, epochs=2, key=KEY, seed=1, device="cpu")
        with timed(f"{where}: audit"):
            report = kf.audit(model, data, kf.Linf(0.1), attackers=["white_box"], effort="quick")
        return digest_of(model), report.model_dump(exclude={"seconds"})

    kf.train(
        replace(data, train=data.train[:64]), "plain", epochs=1, device="cpu"
    )  # PyTorch imports much on first use.
    torch.set_num_threads(2)
    work("one process, two threads")
    torch.set_num_threads(1)
    local = work("one process, one thread")
    with two_nodes() as nodes, ExitStack() as stack:
        with timed("joining the cluster"):
            stack.enter_context(kf.cluster(nodes.address))
        equal = [work(f"two nodes, workers {state}") == local for state in ("cold", "warm")]
        with timed("200 empty jobs"):
            list(spread(lambda *_: None, None, range(200), torch.device("cpu")))
    print("Weights and reports equal the one-thread run's:", all(equal))
    raise typer.Exit(not all(equal))


@app.command()
def kills():
    """Kill the driver, then a whole node, and compare with an unbroken local run."""
    train = "train data.npz --recipe kda --channels 4 --arch tiny --epochs 6 --seed 1 --device cpu"
    with tempfile.TemporaryDirectory() as name, two_nodes() as nodes:
        folder, remote = Path(name), f"{train} --out ray --ray {nodes.address}"
        write_data(folder / "data.npz", 1024)
        for out in ("local", "ray"):
            KEY.save(folder / f"{out}.key")
        succeed(folder, f"{train} --out local")
        assert run(folder, remote, place="/network 2", step=2).status == -9
        resumed = start(folder, remote)
        while resumed.process.is_alive() and not list(folder.rglob("network 3*")):
            time.sleep(0.01)
        nodes.kill_second_node()
        print(resumed.wait().output)
        equal = resumed.status == 0 and fingerprint(folder / "ray") == fingerprint(folder / "local")
    print("The weights equal the local run's:", equal)
    raise typer.Exit(not equal)


if __name__ == "__main__":
    app()
