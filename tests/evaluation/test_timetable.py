"""An audit under a time budget. A made-up clock makes each shard take one second an image."""

import json
from types import SimpleNamespace

import pytest
import scipy.stats
from evaluation.test_figures import exact, kinds, linear

import keyfold as kf
from keyfold.evaluation import auditor, certification, phases, timetable

THREAT = kf.Linf(0.015)
MODEL, IMAGES, LABELS, MARGINS, GAPS = linear(3, count=200)


@pytest.fixture
def clock(monkeypatch):
    now, real = SimpleNamespace(seconds=0.0), phases.audit_shard

    def slow(config, shard, device):
        now.seconds += len(shard.split)
        return real(config, shard, device)

    for module in (auditor, phases, timetable):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(phases, "audit_shard", slow)
    monkeypatch.setattr(phases.ModelAudit, "_price", lambda *_: timetable.Price(1.0))
    monkeypatch.setitem(phases._LARGEST_SHARD, "cpu", 25)
    return now


def audit(**options):
    return kf.audit(MODEL, (IMAGES, LABELS), THREAT, **{"effort": "quick"} | options)


def test_an_attacker_that_does_not_fit_gets_fewer_images_at_full_strength(clock, tmp_path):
    report = audit(minutes=130 / 60, attackers="white_box")
    truth = exact(THREAT, IMAGES, MARGINS, GAPS)[:125]
    assert clock.seconds == 125 and report.attacked == {"white_box": 125} and report.images == 200
    assert report.per_image.robust["white_box"] == truth.tolist()
    assert report.intervals["white_box"] == pytest.approx(scipy.stats.binomtest(int(truth.sum()), 125).proportion_ci())
    assert "out_of_time" in kinds(report) and report.cell("white_box").endswith("of 125")
    report.save(tmp_path)


def test_one_that_fits_on_too_few_is_not_run_and_its_price_is_given(clock):
    report = audit(minutes=2)
    assert report.attacked == {"white_box": 100} and clock.seconds <= 120
    assert "3 min" in report.not_run["score_queries"] and "--attackers score_queries" in report.not_run["score_queries"]


def test_the_default_has_a_budget_that_named_attackers_do_not(clock):
    assert audit().attacked == {"white_box": 200}
    assert audit(attackers="white_box,score_queries").attacked == {"white_box": 200, "score_queries": 200}
    assert audit(attackers="white_box,score_queries", minutes=0.01).attacked == {"white_box": 50, "score_queries": 50}


def test_a_keyed_model_gets_transfer_whatever_the_time(clock, trained, small_data):
    options = {"effort": "quick", "limit": 8, "surrogates": trained("plain"), "minutes": 0.01}
    assert set(kf.audit(trained("kda"), small_data, **options).attacked) == {"white_box", "transfer"}
    assert set(kf.audit(trained("plain"), small_data, **options).attacked) == {"white_box"}


def test_shards_that_the_time_keeps_from_escalating_lose_their_figure(clock, monkeypatch):
    slow = phases.audit_shard

    def masked_in_the_last_shard(config, shard, device):
        saved = slow(config, shard, device)
        result = json.loads(saved["json"].numpy().tobytes())
        result["escalation_breaks"] = {str(THREAT): 20} if shard.first == 175 else result["escalation_breaks"]
        return {"json": saved["json"].new_tensor(list(json.dumps(result).encode()))}

    monkeypatch.setattr(phases, "audit_shard", masked_in_the_last_shard)
    assert audit(attackers="white_box", minutes=280 / 60).attacked == {"white_box": 75}


def test_an_interruption_leaves_a_partial_report_and_the_plan_comes_first(keyfold, trained, monkeypatch, tmp_path):
    def interrupted(config, shard, device, real=phases.audit_shard):
        if "white_box" not in config.attackers:
            raise KeyboardInterrupt
        return real(config, shard, device)

    kf.save(trained("plain"), "model")
    monkeypatch.setattr(phases, "audit_shard", interrupted)
    result = keyfold(
        "audit", "model", "sample", "--limit", 8, "--effort", "quick", "--attackers", "white_box,score_queries"
    )
    saved = json.loads((tmp_path / "audit/report.json").read_text())
    assert result.status == 130 and result.err.index("Expected time") < result.err.index("white_box leaves")
    assert not saved["complete"] and saved["robust_accuracy"]["white_box"] < saved["clean_accuracy"]
    assert saved["robust_accuracy"]["score_queries"] is None
    assert "has not finished" in (tmp_path / "audit/report.html").read_text()


def test_images_that_are_sorted_by_class_are_not_cut_short(clock):
    order = LABELS.argsort()
    report = kf.audit(MODEL, (IMAGES[order], LABELS[order]), THREAT, effort="quick", minutes=2)
    assert report.attacked == {"white_box": 200} and "does not fit" in report.not_run["label_queries"]


def test_proofs_keep_to_the_time_on_images_that_are_sorted_by_class(clock, monkeypatch):
    monkeypatch.setattr(certification, "time", phases.time)
    monkeypatch.setattr(certification.Prover, "batch", 50)
    order = LABELS.argsort()
    options = {"attackers": "white_box", "effort": "quick", "minutes": 2, "certify": True}
    report = kf.audit(MODEL, (IMAGES[order], LABELS[order]), THREAT, **options)
    assert "proofs_out_of_time" in kinds(report)
    assert 0 < report.certified_accuracy <= float(exact(THREAT, IMAGES, MARGINS, GAPS).float().mean())
