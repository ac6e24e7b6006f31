"""Both reproductions from end to end, at a tiny scale."""

import json
import os
import re
import shutil
import stat
from dataclasses import replace

import pytest
import torch

import keyfold as kf
from keyfold.data import Split
from keyfold.models import resumable
from keyfold.papers import Reproduction, dat, kda, lab, reproduce
from keyfold.papers.scales import dat_scales, kda_scales

BRIEF = kf.Recipe(arch="tiny", epochs=1, batch_size=32)
EFFORT = {"images": 12, "cw_steps": 10, "cw_searches": 2}
KDA = kda_scales((3, 32, 32))["laptop"]
FAMILY = KDA.deep[0].but(vanilla=BRIEF, channel=BRIEF)
KDA = KDA.but(
    carlini=FAMILY.but(networks=KDA.carlini.networks),
    deep=(FAMILY,),
    targets=2,
    pixel_images=4,
    population=4,
    generations=1,
    **EFFORT,
)
DAT = dat_scales((1, 28, 28))["laptop"].but(
    target=BRIEF.but(epochs=2), local="tiny", holdout="tiny", count=4, tuning_images=8, further_epochs=2, **EFFORT
)


@pytest.fixture(scope="module")
def data(sample):
    classes = tuple(f"<b>${name}$" for name in sample.classes)
    return replace(sample, train=sample.train[:96], val=sample.val[:8], test=sample.test[:24], classes=classes)


@pytest.fixture(scope="module")
def kda_run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kda")
    return reproduce("kda", data, folder, scale=KDA, dataset="fashion-mnist", seed=0, device="cpu"), folder


def run_dat(data, folder, dataset="fashion-mnist"):
    return reproduce("dat", data, folder, scale=DAT, dataset=dataset, seed=0, device="cpu")


@pytest.fixture(scope="module")
def dat_run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dat")
    return run_dat(data, folder), folder


@pytest.fixture
def work(monkeypatch):
    """Records each training and each attack that is really carried out."""
    done = []

    def record(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, **kwargs: done.append(name) or real(*args, **kwargs))

    record(resumable, "run_training")
    record(lab, "attack")
    return done


def test_kda_has_every_table_with_a_control_beside_each_keyed_column(kda_run):
    report, _ = kda_run
    assert sorted(table.name[6:] for table in report.tables) == ["1", "2", "3", "4a", "4b", "5", "6", "7a", "7b"]
    assert sorted(picture.name for picture in report.pictures) == ["Figure 11", "Figure 8"]
    for table in report.tables:
        for column, following in zip(table.columns, [*table.columns[1:], None], strict=True):
            assert not column.startswith("KDA") or following == column.replace("KDA", "No key")
    assert report.table("Table 4a").columns == report.table("Table 4b").columns
    row = report.table("Table 1").rows["C&W L2"]
    assert (row["KDA 3"].paper[0].value, row["No key 3"].paper) == (9.26, ())
    assert row["Attacked vanilla"].ours > 90


def test_the_networks_are_trained_once_for_all_tables(kda_run):
    assert len(list(kda_run[1].glob("private/models/*/manifest.json"))) == 5


def test_a_cell_is_the_error_of_a_model_with_only_those_channels(data):
    key, layout = kf.Key(bytes(32)), kf.defence.Layout.kda(3, aggregation="logits")
    large, small = (
        kf.train(data, BRIEF, layout=layout.but(channels=layout.channels[:count]), key=key, seed=0, device="cpu")
        for count in (3, 2)
    )
    images, labels = data.test
    expected = small.predict(images)
    torch.testing.assert_close(kda.submodel(large, [0, 1])(images), expected.scores, atol=1e-3, rtol=0)
    wrong = 100 * float((expected.labels != labels).double().mean())
    assert kda.errors({"two": kda.Column(large, [[0, 1]])}, images, labels) == {"two": wrong}


def test_dat_has_every_figure(dat_run):
    report, _ = dat_run
    assert [picture.name for picture in report.pictures] == ["Figure 5", "Figure A2", "Figure 3"]
    success, failure = (report.table(name).rows for name in ("Figure 5", "Figure A2"))
    rates = [success[attack]["DAT"].ours for attack in ("FGSM", "I-FGSM", "DeepFool", "C&W")]
    assert success["Mean"]["DAT"].ours == pytest.approx(sum(rates) / 4) == 100 - failure["Mean"]["DAT"].ours
    assert (success["Mean"]["DAT"].paper[0].value, failure["Mean"]["DAT"].paper[0].value) == (24.3, 75.7)
    assert report.table("Figure 6").columns == ["Local", "Holdout", "Without", "Baseline", "DAT"]
    assert report.settings["Test images"].model_dump() == {"paper": "1,000", "ours": "12"}


def test_the_gpu_scale_has_each_deep_network_and_no_one_pixel(data, tmp_path):
    scale = kda_scales((3, 32, 32))["gpu"].but(cw_steps=2, cw_searches=1, draws=1).trained(batch_size=32)
    few = replace(data, train=data.train[:64])
    report = reproduce("kda", few, tmp_path, scale=scale, arch="tiled", epochs=1, limit=4, device="cpu")
    deep = [f"Table {number}, {network}" for network in ("VGG16", "ResNet18") for number in ("2", "7b")]
    assert [table.name for table in report.tables] == ["Table 1", "Table 5", "Table 7a", *deep]
    assert report.finished and "OnePixel" not in report.settings


@pytest.mark.cuda
@pytest.mark.parametrize(("paper", "scale"), [("kda", KDA), ("dat", DAT)])
def test_both_run_and_resume_on_a_gpu(data, tmp_path, paper, scale):
    first, again = (reproduce(paper, data, tmp_path, scale=scale, device="cuda") for _ in range(2))
    assert first.finished and first.tables == again.tables


@pytest.mark.parametrize("run", ["kda_run", "dat_run"])
def test_the_report_stands_alone_and_keeps_the_secrets(request, run):
    report, folder = request.getfixturevalue(run)
    html, text = ((folder / name).read_text("utf-8") for name in ("report.html", "report.json"))
    assert Reproduction.model_validate_json(text).tables == report.tables and json.loads(text)["finished"]
    assert {source[:11] for source in re.findall(r'(?:src|href)="([^"]*)"', html)} == {"data:image/"}
    assert html.count("<img") == len(report.pictures) and "<b>" not in html
    assert (folder / "private/run.key").read_text().split(":")[1][:16] not in html + text
    assert os.name != "posix" or stat.S_IMODE((folder / "private").stat().st_mode) == 0o700


def test_a_stopped_run_leaves_its_tables_and_goes_on_to_the_same_result(data, dat_run, tmp_path, work):
    def stop(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(dat, "_accuracy", stop)
        run_dat(data, tmp_path)
    partial = Reproduction.model_validate_json((tmp_path / "report.json").read_bytes())
    assert not partial.finished and partial.tables == dat_run[0].tables[:3]
    assert "has not finished" in (tmp_path / "report.html").read_text("utf-8")
    work.clear()
    assert run_dat(data, tmp_path).tables == dat_run[0].tables
    # Four attacks for the picture, three that can aim, and one on each target.
    assert work == ["attack"] * 10


def test_changed_test_images_are_noticed_and_do_not_move_the_strengths(data, dat_run, tmp_path, work, capsys):
    shutil.copytree(dat_run[1], tmp_path, dirs_exist_ok=True)
    with kf.show_progress():
        report = run_dat(replace(data, test=Split(255 - data.test.images, data.test.labels)), tmp_path, dataset=None)
    assert "differ from the last run's" in capsys.readouterr().err
    assert set(work) == {"attack"}
    assert report.table("Attack strengths") == dat_run[0].table("Attack strengths")
    assert report.dataset is None and not any(table.compared for table in report.tables)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pgd", "no paper"),
        ("kda --scale huge", "no scale"),
        ("kda --arch lenet", "no network"),
        ("kda --dataset svhn", "must be one of"),
        ("dat --dataset cifar10", "3×32×32"),
        ("dat --out audit", "other work"),
    ],
)
def test_the_command_names_a_mistake_and_harms_nothing(keyfold, tmp_path, arguments, message):
    (tmp_path / "audit").mkdir()
    (tmp_path / "audit/report.json").write_text("mine")
    finished = keyfold("reproduce", *arguments.split(), "--data", "sample")
    assert finished.status == 2 and message in finished.err
    assert (tmp_path / "audit/report.json").read_text() == "mine" and not (tmp_path / "results").exists()


def test_the_command_reuses_a_finished_run(keyfold, data, dat_run, tmp_path, work, monkeypatch):
    shutil.copytree(dat_run[1], tmp_path / "results")
    monkeypatch.setattr("keyfold.papers.reproduction.load_data", lambda _: data)
    monkeypatch.setattr("keyfold.papers.reproduction.dat_scales", lambda _: {"laptop": DAT, "paper": DAT})
    finished = keyfold("reproduce", "dat", "--data", "sample", "--seed", 0, "--device", "cpu")
    assert finished.status == 0 and "report.html" in finished.out and "Training the target" in finished.err
    assert not work
