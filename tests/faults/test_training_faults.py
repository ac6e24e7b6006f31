import itertools
import shutil
import signal
import time
from functools import partial

import pytest
from rigs.faults import Child, fingerprint, run, start, succeed, write_data
from rigs.models import untrained

import keyfold as kf
from keyfold.support.errors import BundleError

UNSEEDED = "train data.npz --recipe kda --channels 2 --arch tiny --epochs 2 --device cpu"
TRAIN = f"{UNSEEDED} --seed 1"


@pytest.fixture(scope="module")
def unbroken(start_folder, tmp_path_factory):
    folder = shutil.copytree(start_folder, tmp_path_factory.mktemp("unbroken") / "work")
    succeed(folder, TRAIN)
    return fingerprint(folder / "model")


@pytest.fixture
def earlier(folder):
    kf.save(untrained(), folder / "model")
    return fingerprint(folder / "model")


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_resumed_training_loses_at_most_an_epoch_and_ends_with_the_same_weights(folder, unbroken, stop, status):
    stopped = run(folder, TRAIN, signal=stop, place="network 2", step=2)
    assert stopped.status == status and "Traceback" not in stopped.output
    with pytest.raises(BundleError, match="run the same command again"):
        kf.load(folder / "model")
    # A rewritten checkpoint of the finished network would end this run too.
    resumed = run(folder, TRAIN, place="/network 1", step=1)
    assert resumed.status == 0 and "network 2 of 2 after epoch 1 of 2" in resumed.output
    assert fingerprint(folder / "model") == unbroken
    assert not list(folder.rglob("*.checkpoint"))


def test_the_key_and_a_secret_seed_are_on_disk_before_training_starts(folder, tmp_path):
    (folder / "model.key").unlink()
    assert run(folder, UNSEEDED, place="network 1", step=1).status == -9
    key, twin = kf.Key.load(folder / "model.key"), shutil.copytree(folder, tmp_path / "twin")
    for place in (folder, twin):
        succeed(place, UNSEEDED)
    assert fingerprint(folder / "model") == fingerprint(twin / "model")
    assert kf.load(folder / "model").key_check == key.check


@pytest.mark.parametrize("change", ["settings", "data", "key"])
def test_work_from_other_settings_data_or_keys_is_not_mixed_in(folder, start_folder, unbroken, change):
    if change == "data":
        write_data(folder / "data.npz", 255)
    kf.Key.generate().save(folder / "other.key")
    extra = {"settings": " --set flip=true", "data": "", "key": " --key other.key"}[change]
    assert run(folder, TRAIN + extra, place="network 2", step=1).status == -9
    shutil.copy(start_folder / "data.npz", folder)
    assert "starts afresh" in succeed(folder, TRAIN).output
    assert fingerprint(folder / "model") == unbroken


def test_a_kill_at_any_step_of_saving_leaves_the_earlier_model_or_the_new(folder, earlier):
    newer, seen = untrained(seed=1), []
    for step in itertools.count(1):
        kf.save(untrained(), folder / "model", overwrite=True)
        child = Child(folder, partial(kf.save, overwrite=True), newer, "model", step=step).wait()
        seen.append(fingerprint(folder / "model"))
        if child.status != -9:
            break
    assert child.status == 0 and step > 6
    assert [model for model, _ in itertools.groupby(seen)] == [earlier, seen[-1]]


def test_a_kill_after_saving_is_finished_by_the_same_command(folder, unbroken):
    # The first change to this folder makes it, and the second removes it.
    assert run(folder, TRAIN, place=r"\.checkpoints$", step=2).status == -9
    assert fingerprint(folder / "model") == unbroken and (folder / "model/.checkpoints").exists()
    succeed(folder, TRAIN)
    assert fingerprint(folder / "model") == unbroken


def test_an_interrupted_run_gives_no_right_to_replace_a_model(folder, earlier):
    assert run(folder, f"{TRAIN} --overwrite", place="network 1", step=1).status == -9
    assert "holds a trained model" in run(folder, TRAIN).output
    assert fingerprint(folder / "model") == earlier


def test_a_full_disk_is_a_clear_error_that_costs_neither_the_earlier_model_nor_the_work(folder, earlier, unbroken):
    command = f"{TRAIN} --overwrite"
    for stage in ("network 1", "weights-"):
        full = run(folder, command, largest_file=20_000)
        assert full.status == 2 and "cannot write" in full.output and stage in full.output
        assert fingerprint(folder / "model") == earlier and not list(folder.rglob("*partial*"))
        run(folder, command, place="weights-", step=1)
    succeed(folder, command)
    assert fingerprint(folder / "model") == unbroken


def test_a_second_run_on_the_folder_is_refused_and_harms_nothing(folder, earlier, unbroken):
    first = start(folder, f"{TRAIN} --overwrite", signal=signal.SIGSTOP, place="network 1", step=1)
    while not list(folder.rglob("seed.checkpoint")):
        assert first.process.is_alive()
        time.sleep(0.01)
    second = run(folder, f"{UNSEEDED} --overwrite")
    intact = fingerprint(folder / "model") == earlier
    while first.process.is_alive():
        first.signal(signal.SIGCONT)
        time.sleep(0.01)
    assert second.status == 2 and "another keyfold run" in second.output and intact
    assert first.wait().status == 0 and fingerprint(folder / "model") == unbroken
