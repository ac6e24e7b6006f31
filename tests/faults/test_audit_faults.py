import shutil
import signal
from functools import partial

import pytest
from rigs.faults import Child, figures, run, succeed, write_data

from keyfold.papers import reproduce
from keyfold.papers.scales import dat_scales

AUDIT = "audit model data.npz --attackers white_box --effort quick --device cpu --threat linf:0.3"


@pytest.fixture(scope="module")
def audited(start_folder, tmp_path_factory):
    folder = shutil.copytree(start_folder, tmp_path_factory.mktemp("audited") / "work")
    succeed(folder, "train data.npz --recipe kda --channels 1 --arch tiny --epochs 2 --seed 1 --device cpu")
    succeed(folder, f"{AUDIT} --out unbroken")
    return folder


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_an_audit_goes_on_from_its_last_shard(audited, stop):
    command = f"{AUDIT} --out {stop.name}"
    stopped = run(audited, command, signal=stop, place="/shard ", step=2)
    assert stopped.status in (-9, 130) and "Traceback" not in stopped.output
    assert not (audited / stop.name / "report.json").exists()
    assert run(audited, command, place="/shard 0", step=1).status == 0
    assert figures(audited / stop.name / "report.json") == figures(audited / "unbroken/report.json")


def test_shards_of_another_threat_are_not_mixed_in(audited):
    assert run(audited, f"{AUDIT}5 --out changed", place="/shard ", step=2).status == -9
    succeed(audited, f"{AUDIT} --out changed")
    assert figures(audited / "changed/report.json") == figures(audited / "unbroken/report.json")


def test_a_reproduction_goes_on_after_a_kill_and_a_ctrl_c(tmp_path):
    write_data(tmp_path / "data.npz", 128, side=8, tests=8)
    laptop = dat_scales((1, 8, 8))["laptop"].but(local="tiny", holdout="tiny", count=8, tuning_images=4)
    scale = laptop.but(target=laptop.target.but(arch="tiny", epochs=2, batch_size=32), cw_steps=2, cw_searches=1)

    def attempt(out, **harm):
        return Child(
            tmp_path, partial(reproduce, scale=scale, seed=1, device="cpu"), "dat", "data.npz", out, **harm
        ).wait()

    assert attempt("unbroken").status == 0
    assert attempt("broken", place="/network 1", step=2).status == -9
    assert "KeyboardInterrupt" in attempt("broken", signal=signal.SIGINT, place=r"examples/\w", step=5).output
    kept = {file: file.stat().st_mtime_ns for name in ("weights-*", "examples/*") for file in tmp_path.rglob(name)}
    assert attempt("broken").status == 0
    assert figures(tmp_path / "broken/report.json") == figures(tmp_path / "unbroken/report.json")
    assert all(file.stat().st_mtime_ns == written for file, written in kept.items())
