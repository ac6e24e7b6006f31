import csv
import itertools
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import keyfold as kf
from keyfold.support.checkpoints import Checkpoints
from keyfold.training import loop, schedule
from keyfold.training.planning import plan_training

BRIEF = {"arch": "tiny", "threat": "linf:0.1", "seed": 0, "device": "cpu", "allow_chance": True}
COMMAND = ("train", "data.npz", "--arch", "tiny", "--threat", "linf:0.1", "--seed", 0, "--allow-chance")


@pytest.fixture
def few(small_data, tmp_path):
    np.savez(tmp_path / "data.npz", x=small_data.train.images[:300].numpy(), y=small_data.train.labels[:300].numpy())
    return replace(small_data, train=small_data.train[:256], val=small_data.val[:64])


def test_the_last_row_describes_the_averaged_weights_that_are_kept(few):
    rows = []
    model = kf.train(few, epochs=3, averaging=0.5, on_epoch=rows.append, **BRIEF)
    assert [row["epoch"] for row in rows] == [1, 2, 3] and rows[0]["loss"] > rows[2]["loss"]
    clean = (model.predict(few.val.images).labels == few.val.labels).float().mean()
    robust = 1 - kf.attack(model, *few.val, "linf:0.1", seed=0).success.float().mean()
    assert rows[2]["clean_accuracy"] == pytest.approx(float(clean), abs=0.02)
    assert rows[2]["robust_accuracy"] == pytest.approx(float(robust), abs=0.07)


def test_the_command_prints_its_plan_and_logs_the_rows_that_on_epoch_gets(few, keyfold):
    rows, result = [], keyfold(*COMMAND, "--epochs", 2, "--log", "history.csv")
    kf.train("data.npz", epochs=2, on_epoch=rows.append, **BRIEF)
    logged = list(csv.DictReader(Path("history.csv").read_text().splitlines()))
    assert logged == [{name: str(value) for name, value in row.items()} for row in rows]
    assert result.err.index("Expected time") < result.err.index("epoch 1 of 2") < result.err.index("epoch 2 of 2")


def test_a_log_replaces_only_a_log_and_stays_out_of_the_bundle(few, keyfold):
    Path("notes.csv").write_text("mine")
    assert "not a training log" in keyfold(*COMMAND, "--log", "notes.csv").err
    assert "beside it" in keyfold(*COMMAND, "--log", "model/history.csv").err
    assert "inside the input" in keyfold(*COMMAND, "--log", "data.npz").err
    assert Path("notes.csv").read_text() == "mine" and not Path("model").exists()


def test_minutes_settle_the_epochs_once_and_a_resumed_run_reports_every_epoch(few, monkeypatch, tmp_path):
    seconds, rows, usual = iter([15, 1]), [], loop._Loop._epoch
    monkeypatch.setattr(schedule, "epoch_seconds", lambda *_: next(seconds))

    def interrupted(self, epoch, *rest):
        if epoch == 1:
            monkeypatch.setattr(loop._Loop, "_epoch", usual)
            raise KeyboardInterrupt
        usual(self, epoch, *rest)

    monkeypatch.setattr(loop._Loop, "_epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kf.train(few, minutes=1, checkpoints=tmp_path / "run", **BRIEF)
    model = kf.train(few, minutes=1, checkpoints=tmp_path / "run", on_epoch=rows.append, **BRIEF)
    assert model.recipe.epochs == 3 and [row["epoch"] for row in rows] == [1, 2, 3]
    assert all(map(torch.equal, model.parameters(), kf.train(few, model.recipe, **BRIEF).parameters()))


@pytest.mark.parametrize(("changes", "cause"), [({"minutes": 0}, "above 0"), ({"minutes": 1, "epochs": 2}, "either")])
def test_minutes_that_cannot_work_are_refused(few, changes, cause):
    with pytest.raises(kf.KeyfoldError, match=cause):
        kf.train(few, **BRIEF, **changes)


def test_slow_first_steps_do_not_cost_a_long_run_its_epochs(few, monkeypatch):
    durations = itertools.chain([0], [1.5] * 4, itertools.repeat(1))
    clock = SimpleNamespace(perf_counter=itertools.accumulate(durations).__next__)
    plan = plan_training(few, arch="tiny", batch_size=len(few.train) // 5)
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(loop, "_VALIDATION_COST", 0)
    monkeypatch.setattr(schedule, "_LONGEST_RUN", 1000)
    assert schedule.scheduled(plan, torch.device("cpu"), 50, Checkpoints()).recipe.epochs == 0.8 * 50 * 60 / 5
