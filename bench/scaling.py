"""What a Ray cluster costs and gains, and what it survives. Both nodes are on this machine, with one core each.

python -m bench.scaling overhead
python -m bench.scaling kills
"""

from tests.rigs.cluster import two_nodes  # isort: skip

import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import typer

import keyfold as kf
from keyfold.distributed import spread
from keyfold.models.identity import digest_of
from tests.rigs.faults import figures, fingerprint, run, start, succeed, write_data
from tests.rigs.models import KEY

app = typer.Typer(add_completion=False)


@contextmanager
def timed(name):
    begun = time.perf_counter()
    yield
    print(f"{name:52} {time.perf_counter() - begun:6.2f} s", flush=True)


def _training(data):
    return lambda: digest_of(kf.train(data, "kda", channels=4, epochs=2, key=KEY, seed=1, device="cpu"))


def _auditing(data):
    model = kf.train(data, "kda", channels=1, arch="tiny", epochs=1, key=KEY, seed=1, device="cpu")
    audit = partial(kf.audit, model, data, kf.Linf(0.1), attackers=["white_box"], effort="quick")
    return lambda: audit().model_dump(exclude={"seconds"})


@app.command()
def overhead(only: str = ""):
    """Train four channels, and audit a tiny model on two shards, in this process and on the cluster."""
    sample = kf.load_data("sample")
    data = replace(sample, train=sample.train[:4000], test=sample.test[:1000])
    # Training the audited model also pays for what PyTorch imports on first use.
    tasks = {name: make(data) for name, make in {"train": _training, "audit": _auditing}.items()}

    def work(where):
        results = {}
        for name in [only] if only else tasks:
            with timed(f"{where}: {name}"):
                results[name] = tasks[name]()
        return results

    torch.set_num_threads(2)
    work("one process, two threads")
    torch.set_num_threads(1)
    local = work("one process, one thread")
    with two_nodes() as nodes, ExitStack() as stack:
        with timed("joining the cluster"):
            stack.enter_context(kf.cluster(nodes.address))
        runs = [work(f"two nodes, workers {state}") for state in ("cold", "warm")]
        with timed("200 empty jobs"):
            list(spread(lambda *_: None, None, range(200), torch.device("cpu")))
    equal = {name: all(results[name] == local[name] for results in runs) for name in local}
    print("Equal to the one-thread run:", equal)
    raise typer.Exit(not all(equal.values()))


def _with_a_node_killed(folder, command, sign, *, driver_killed_at):
    """Run `command` on a new cluster and kill its driver. Run it again, and kill a node once the file `sign` exists."""
    with two_nodes() as nodes:
        command = f"{command} --ray {nodes.address}"
        assert run(folder, command, place=driver_killed_at, step=1).status == -9
        resumed = start(folder, command)
        while resumed.process.is_alive() and not list(folder.rglob(sign)):
            time.sleep(0.01)
        assert resumed.process.is_alive(), resumed.wait().output
        nodes.kill_second_node()
        assert resumed.wait().status == 0, resumed.output


@app.command()
def kills():
    """In a training and in an audit, kill the driver and then a whole node, and compare with unbroken local runs."""
    train = "train data.npz --recipe robust --channels 4 --arch tiny --epochs 3 --seed 1 --device cpu"
    audit = "audit local data.npz --attackers white_box --effort quick --threat linf:0.3 --device cpu"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder / "data.npz", 512, tests=1520)
        for out in ("local", "ray"):
            KEY.save(folder / f"{out}.key")
        succeed(folder, f"{train} --out local")
        _with_a_node_killed(folder, f"{train} --out ray", "network 3*", driver_killed_at="/network 2")
        assert fingerprint(folder / "ray") == fingerprint(folder / "local")
        print("The weights equal the local run's.", flush=True)
        _with_a_node_killed(folder, f"{audit} --out ray-audit", "shard 500*", driver_killed_at="/shard 500")
        succeed(folder, f"{audit} --out local-audit")
        assert figures(folder / "ray-audit/report.json") == figures(folder / "local-audit/report.json")
        print("The report equals the local run's.")


if __name__ == "__main__":
    app()
