"""Kills, rival runs, a full disk and hostile bundles, at full count. A command fails if anything is lost or wrong.

python -m bench.faults kills
python -m bench.faults reruns
python -m bench.faults rivals
python -m bench.faults full-disk FOLDER_ON_A_SMALL_DISK
python -m bench.faults hostile
"""

import random
import resource
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import typer

import keyfold as kf
from tests.rigs import hostile as bundles
from tests.rigs.faults import Child, figures, fingerprint, run, start, succeed, write_data

TRAIN = "train data.npz --recipe robust --channels 2 --arch tiny --epochs 3 --device cpu --overwrite"
_LARGEST_DISK = 64 << 20

app = typer.Typer(add_completion=False)


@contextmanager
def workplace(parent=None):
    """Yield a folder with data, and the models that seeds 1 and 2 give. The first is in `model/`."""
    with tempfile.TemporaryDirectory(dir=parent) as name:
        folder, models = Path(name), {}
        write_data(folder / "data.npz", tests=2000)
        for seed in (2, 1):
            succeed(folder, f"{TRAIN} --seed {seed}")
            models[seed] = fingerprint(folder / "model")
        yield folder, models


def seconds_of(folder, command):
    begun = time.monotonic()
    succeed(folder, command)
    return time.monotonic() - begun


def stopped_after(seconds, folder, command, stop):
    """Tell whether `command` was still running when it got the signal `stop`."""
    child = start(folder, command)
    time.sleep(seconds)
    child.signal(stop)
    return child.wait().status != 0


@app.command()
def kills(count: int = 50):
    """SIGKILL a training over an earlier model at random times, and then before each of its changes to a file."""
    chance, left = random.Random(0), Counter()
    with workplace() as (folder, models):
        seconds, old = seconds_of(folder, f"{TRAIN} --seed 1"), 1

        def judge(kind, killed):
            nonlocal old
            found = fingerprint(folder / "model")
            assert found in models.values()
            left[kind, "the earlier model" if found == models[old] else "the new model"] += killed
            old = 3 - old
            succeed(folder, f"{TRAIN} --seed {old}")
            assert fingerprint(folder / "model") == models[old]
            assert len(list((folder / "model").glob("*"))) == 3  # manifest, weights and lock
            return killed

        while left.total() < count:
            command = f"{TRAIN} --seed {3 - old}"
            judge("at a random time", stopped_after(chance.uniform(0, seconds), folder, command, signal.SIGKILL))
        step = 1
        while judge("before a change", run(folder, f"{TRAIN} --seed {3 - old}", step=step).status != 0):
            step += 1
    for (kind, state), number in sorted(left.items()):
        print(f"{number:3} kills {kind} left {state}")
    print("Every rerun ended with the weights of an unbroken run.")


@app.command()
def reruns(count: int = 4):
    """Stop `audit` and `reproduce` at random times, by SIGKILL and Ctrl-C in turn, and compare their reports."""
    chance = random.Random(0)
    with workplace() as (folder, _):
        write_data(folder / "few.npz", 128, side=28, tests=16)
        for command in (
            "audit model data.npz --effort quick --attackers white_box --threat linf:0.2 --device cpu",
            "reproduce kda --data few.npz --epochs 1 --limit 2 --seed 1 --device cpu",
        ):
            whole, broken = (folder / f"{command.split()[0]}-{kind}" for kind in ("whole", "broken"))
            seconds, stops = seconds_of(folder, f"{command} --out {whole}"), 0
            if (whole / "private").exists():  # A reproduction's figures depend on its key.
                kf.Key.load(whole / "private/run.key").save(broken / "private/run.key")
            for number in range(count):
                stop, delay = (signal.SIGKILL, signal.SIGINT)[number % 2], chance.uniform(0.1, 0.4) * seconds
                stops += stopped_after(delay, folder, f"{command} --out {broken}", stop)
            succeed(folder, f"{command} --out {broken}")
            assert figures(broken / "report.json") == figures(whole / "report.json")
            print(f"{command.split()[0]}: stopped {stops} times, and its report equals an unbroken run's")


@app.command()
def top_targets(count: int = 10):
    """Start two different trainings on one folder, up to half a second apart."""
    chance, refused = random.Random(0), 0
    with workplace() as (folder, models):
        for _ in range(count):
            children = {}
            for seed in chance.sample(list(models), 2):
                children[seed] = start(folder, f"{TRAIN} --seed {seed}")
                time.sleep(chance.random() ** 3 / 2)
            finished = [seed for seed, child in children.items() if child.wait().status == 0]
            assert all(child.status == 0 or "another keyfold run" in child.output for child in children.values())
            assert fingerprint(folder / "model") in [models[seed] for seed in finished]
            refused += 2 - len(finished)
    print(f"In {count} pairs, {refused} runs were refused, and the bundle was always that of a run that finished.")


@app.command()
def full_disk(disk: Path, count: int = 12):
    """Train with less and less room on `disk`, which must be a small file system that may be filled."""
    if shutil.disk_usage(disk).total > _LARGEST_DISK:
        raise typer.BadParameter("give a disk of 64 MiB or less, such as a tmpfs")
    with workplace(disk) as (folder, models):
        failures, old = 0, 1
        for room in reversed(range(0, count * 100_000, 100_000)):
            (folder / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room))
            command = f"{TRAIN} --seed {3 - old}"
            if (child := run(folder, command)).status:
                failures += 1
                assert child.status == 2 and "No space left" in child.output, child.output
                assert fingerprint(folder / "model") == models[old]
            (folder / "filler").unlink()
            succeed(folder, command)
            old = 3 - old
            assert fingerprint(folder / "model") == models[old]
    print(f"{failures} of {count} runs met a full disk. Each said so, kept the earlier model, and went on later.")


def measure_refusal(bundle):
    before, begun = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    bundles.refusal(bundle)
    print(time.process_time() - begun, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)


@app.command()
def hostile():
    """The processor time and memory that it takes to refuse each hostile bundle, under a cap of 512 MiB."""
    for name in bundles.CASES:
        with tempfile.TemporaryDirectory() as folder:
            child = Child(folder, measure_refusal, bundles.make(name, folder), more_memory=512 << 20).wait()
        assert child.status == 0, child.output
        seconds, memory = map(float, child.output.split())
        print(f"{name:32} {seconds:5.2f} s {memory:5.0f} MiB")


if __name__ == "__main__":
    app()
