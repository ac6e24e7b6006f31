"""Runs the command in cheap child processes, and harms them."""

import json
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import keyfold as kf
from keyfold.cli.app import main

# Children are forked from one idle process that has imported everything, and has started no threads.
_CHILDREN = multiprocessing.get_context("forkserver")
_PARTS = ("cli.app", "evaluation.auditor", "models.opening", "papers.reproduction", "serving.app", "serving.server")
_CHILDREN.set_forkserver_preload(["torch._dynamo", *(f"keyfold.{part}" for part in _PARTS)])
_CHANGES = ("os.rename", "os.link", "os.remove", "os.mkdir", "os.rmdir")


@dataclass(frozen=True)
class Harm:
    """What befalls a child.

    It gets `signal` just before its `step`-th change to a file whose path matches `place`. Its files cannot grow
    beyond `largest_file` bytes, nor its address space by more than `more_memory`.
    """

    signal: int = signal.SIGKILL
    step: int = 0
    place: str = ""
    largest_file: int | None = None
    more_memory: int | None = None

    def arm(self):
        steps = 0

        def watch(event, arguments):
            nonlocal steps
            changes = event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
            if changes and any(re.search(self.place, str(path)) for path in arguments[:2]):
                steps += 1
                if steps == self.step:
                    os.kill(os.getpid(), self.signal)

        sys.addaudithook(watch)
        if self.largest_file is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.largest_file,) * 2)
        if self.more_memory is not None:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + self.more_memory,) * 2)


def _live(function, arguments, folder, log, harm):
    os.chdir(folder)
    os.environ["KEYFOLD_CACHE"] = str(Path(folder, "cache"))
    with Path(log).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    harm.arm()
    function(*arguments)


class Child:
    """Calls an importable `function` in `folder`, on one thread. After `wait`, it has a `status` and an `output`."""

    def __init__(self, folder, function, *arguments, **harm):
        descriptor, self._log = tempfile.mkstemp()
        os.close(descriptor)
        self.process = _CHILDREN.Process(target=_live, args=(function, arguments, folder, self._log, Harm(**harm)))
        self.process.start()

    def signal(self, number):
        if self.process.is_alive():
            with suppress(ProcessLookupError):  # It may end just now.
                os.kill(self.process.pid, number)

    def printed(self):
        return Path(self._log).read_text()

    def wait(self):
        self.process.join(600)
        self.signal(signal.SIGKILL)
        self.status, self.output = self.process.exitcode, self.printed()
        Path(self._log).unlink()
        return self


def with_broken_stdout(pipe, arguments):
    """Run the command in a child whose output is a closed pipe, or else a full disk."""
    if pipe:
        reader, writer = os.pipe()
        os.close(reader)
    else:
        writer = os.open("/dev/full", os.O_WRONLY)
    os.dup2(writer, sys.stdout.fileno())
    main(arguments)


def start(folder, command, **harm):
    """Start `keyfold COMMAND` in `folder`."""
    return Child(folder, main, command.split(), **harm)


def run(folder, command, **harm):
    return start(folder, command, **harm).wait()


def succeed(folder, command):
    child = run(folder, command)
    assert child.status == 0, child.output
    return child


def serve(folder, options):
    """Run `keyfold serve OPTIONS` on a free port, as `answering` does."""
    return answering(start(folder, f"serve {options} --port 0"))


@contextmanager
def answering(child):
    """Yield a child that is a server, and the URL that it prints first. Stop it after the block."""
    try:
        while "\n" not in child.printed():
            assert child.process.is_alive()
            time.sleep(0.01)
        yield child, child.printed().split()[0]
    finally:
        child.signal(signal.SIGTERM)
        child.wait()


def write_data(path, count=256, side=12, tests=520):
    """Write `count` training images of the packaged sample, and `tests` for testing, shrunk, as an .npz file."""
    sample, arrays = kf.load_data("sample"), {}
    for name, (images, labels) in {"train": sample.train[:count], "test": sample.test[:tests]}.items():
        small = torch.nn.functional.adaptive_avg_pool2d(images.float(), side).byte()
        arrays |= {f"x_{name}": small[:, 0].numpy(), f"y_{name}": labels.numpy()}
    np.savez(path, **arrays)


def figures(report):
    """Return a `report.json` without the work that it took, of which a resumed run does less."""

    def timeless(fields):
        return {name: value for name, value in fields.items() if name not in ("seconds", "date", "command")}

    fields = json.loads(report.read_text(), object_hook=timeless)
    return fields | {"passes": None} if "paper" in fields else fields


def fingerprint(bundle):
    """Load a bundle with the key beside it, and return what tells it from any other model."""
    model = kf.load(bundle)
    return model.key_check, b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
