from rigs.cluster import two_nodes  # isort: skip

import os
import signal
import socket
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import ray
import torch
from rigs.models import KEY

import keyfold as kf
from keyfold.defence import Layout
from keyfold.distributed import parallel_map, pool
from keyfold.models.resumable import train_plan
from keyfold.support.checkpoints import Checkpoints
from keyfold.support.errors import DataError, OutputError, SettingError
from keyfold.support.seeds import derive_seed
from keyfold.training import Diverse, Examples, trainer
from keyfold.training.planning import plan_training

CPU = torch.device("cpu")


def results(work, shared, jobs):
    return [result for _, result in sorted(parallel_map(work, shared, jobs, CPU), key=lambda pair: pair[0])]


@pytest.fixture(scope="module")
def nodes():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with two_nodes(gpus=1) as nodes, kf.cluster(nodes.address, "cpu"):
        yield nodes
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def plan(small_data):
    data = replace(small_data, train=small_data.train[:256], val=small_data.val[:16], test=small_data.test[:12])
    examples = Diverse(attacks=(Examples(method="fgsm", count=16), Examples(method="ifgsm", count=16)))
    return plan_training(data, kf.Recipe(layout=Layout.kda(2), examples=examples), arch="tiny", epochs=2)


@pytest.fixture(scope="module")
def local(nodes, plan, tmp_path_factory):
    with kf.cluster(None):
        return train_plan(plan, out=tmp_path_factory.mktemp("local"), key=KEY, seed=1, device="cpu")


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:1", "127.0.0.1", "127.0.0.1:port", ""])
def test_what_is_no_running_cluster_is_refused(address):
    with pytest.raises(SettingError, match="HOST:PORT"), kf.cluster(address):
        pass


def test_a_cluster_that_is_down_is_not_waited_for():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(kf.KeyfoldError, match="no Ray cluster answers"), kf.cluster(address):
            pass


def test_jobs_run_on_both_nodes_at_once_and_may_spread_again(nodes, tmp_path):
    def outer(checkpoints, job, device):
        checkpoints.write(f"arrived {job}", {})
        while checkpoints.read(f"arrived {1 - job}") is None:
            pass
        inner = [value for _, value in parallel_map(lambda a, b, _: a * b, job, [3, 4], device)]
        return ray.get_runtime_context().get_node_id(), checkpoints.folder, inner

    places, folders, inner = zip(*results(outer, Checkpoints(tmp_path), [0, 1]), strict=True)
    assert len(set(places)) == 2 and folders == (None, None) and inner == ([0, 0], [3, 4])


def test_a_job_gets_its_slice_in_its_layout_and_the_drivers_threads(nodes):
    def look(_, rows, __):
        return rows.untyped_storage().nbytes(), rows.stride(), torch.get_num_threads()

    rows = torch.zeros(100, 3, 4, 4).to(memory_format=torch.channels_last)[:2]
    torch.set_num_threads(3)  # More than any node has.
    try:
        assert results(look, None, [rows]) == [(rows.nbytes, rows.stride(), 3)]
    finally:
        torch.set_num_threads(1)


def test_errors_reach_the_caller_as_they_would_without_a_cluster(nodes, tmp_path):
    def fail(_, error, __):
        raise error

    with pytest.raises(DataError, match=r"^bad pixels$"):
        results(fail, None, [DataError("bad pixels")])
    with pytest.raises(ZeroDivisionError):
        results(fail, None, [ZeroDivisionError()])
    (tmp_path / "file").touch()
    with pytest.raises(OutputError, match="cannot write"):
        results(lambda kept, *_: kept.write("x", {}), Checkpoints(tmp_path / "file/below"), [0])
    with pytest.raises(kf.KeyfoldError, match="cannot be sent"):
        results(fail, threading.Lock(), [0])


def same_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def test_a_worker_is_sent_its_own_channels_key_and_no_other(nodes, plan, local, tmp_path, monkeypatch):
    pack, sent = pool.pack, []
    monkeypatch.setattr(pool, "pack", lambda *arguments: sent.append(pack(*arguments)) or sent[-1])
    assert same_weights(train_plan(plan, out=tmp_path, key=KEY, seed=1, device="cpu"), local)
    own = [KEY.derive("channel", j)._secret for j in range(2)]
    assert [[key in parcel for key in own] for parcel in sent if any(key in parcel for key in own)] == [
        [True, False],
        [False, True],
    ]
    seed = derive_seed(1, KEY.derive("training").check).to_bytes(8, "little")
    masks = [member.lens.change.mask.numpy().tobytes() for member in local.members]
    hidden = (KEY._secret, KEY._secret.hex().encode(), seed, str(tmp_path).encode(), *masks)
    assert not any(secret in parcel for secret in hidden for parcel in sent)


def test_an_audit_equals_the_local_one(nodes, plan, local):
    def audit():
        report = kf.audit(local, plan.data, kf.Linf(0.03), attackers=["white_box"], effort="quick", allow_chance=True)
        return report.model_dump(exclude={"seconds": True, "provenance": {"date"}})

    with kf.cluster(None):
        expected = audit()
    assert audit() == expected


def test_each_job_takes_a_gpu_where_the_cluster_has_one(nodes):
    with kf.cluster(nodes.address):
        seen = results(lambda _, __, device: (device.type, len(ray.get_gpu_ids())), None, [0, 1])
    assert seen == [("cuda", 1)] * 2


def test_training_outlives_its_driver_and_a_killed_worker(nodes, plan, local, tmp_path, monkeypatch, capsys):
    store, writes, workers = Checkpoints.store, [], {}

    def train_member_and_tell(shared, job, device):
        shared.run.checkpoints.store(f"pid of {job.name}", str(os.getpid()).encode())
        from keyfold.training.trainer import _train_member  # The worker's own, which is not patched.

        return _train_member(shared, job, device)

    def store_and_harm(self, name, content):
        """Runs on the driver, while the worker waits in the middle of its job."""
        store(self, name, content)
        writes.append(name)
        if name.startswith("pid of "):
            workers[name.removeprefix("pid of ")] = int(content)
        elif writes.count(name) == 1 and name == "local model 1":
            raise OutputError("the driver stops here")
        elif writes.count(name) == 1 and name == "network 2 of 2":
            os.kill(workers[name], signal.SIGKILL)

    monkeypatch.setattr(trainer, "_train_member", train_member_and_tell)
    monkeypatch.setattr(Checkpoints, "store", store_and_harm)
    with pytest.raises(OutputError, match="the driver stops"):
        train_plan(plan, out=tmp_path, key=KEY, seed=1, device="cpu")
    with kf.show_progress():
        assert same_weights(train_plan(plan, out=tmp_path, key=KEY, seed=1, device="cpu"), local)
    notes = capsys.readouterr().err
    assert "local model 1 after epoch 1" in notes and "network 2 of 2 after epoch 1" in notes
    assert writes.count("pid of network 2 of 2") == 2
    # Whatever else a node writes, a file of tensors would name their types.
    files = [file for file in Path(nodes.home).rglob("*") if file.is_file()]
    assert files and not any(
        mark in file.read_bytes() for file in files for mark in (b'"dtype":"F32"', b"FloatStorage")
    )
