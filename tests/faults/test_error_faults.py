"""Failures of the machine, of a proxy or of spelling are named in one line, and other devices and graphs work."""

import pickle
import signal
import sys
from types import SimpleNamespace

import httpx
import numpy as np
import onnx
import pytest
import torch
from rigs.faults import Child, run, with_broken_stdout
from rigs.models import KEY, linear, noise, untrained
from rigs.traffic import serving

import keyfold as kf
from keyfold.defence import Layout
from keyfold.models import remote
from keyfold.models.identity import digest_of
from keyfold.models.opening import open_model
from keyfold.support.devices import choose_device, gpu_bytes
from keyfold.support.errors import ModelError, SettingError
from keyfold.support.seeds import fork_rng
from keyfold.training import Adversarial

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randint(256, (7, 3, 4, 5), generator=GENERATOR) / 255
WEIGHT = torch.randn(60, 3, generator=GENERATOR)
LOGITS = X.flatten(1) @ WEIGHT


def write_graph(path, gives, weight=WEIGHT, **options):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        linear (float[N,3,4,5] images) => ({gives}) {{
            features = Relu(images)
            pooled = GlobalAveragePool(features)
            rows = Flatten(features)
            scores = MatMul(rows, weight)
            sigmoid = Sigmoid(scores)
            confidence = ReduceMax<axes=[1]>(scores)
            labels = ArgMin<axis=1>(scores)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weight), "weight"))
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, **options)
    return str(path)


@pytest.mark.parametrize("first", ["float[N,3,4,5] features", "float[N,3,1,1] pooled", "float[N,1] confidence"])
def test_an_onnx_output_before_the_logits_is_not_taken_for_them(tmp_path, first):
    model = open_model(write_graph(tmp_path / "a.onnx", f"{first}, float[N,3] scores")).model
    torch.testing.assert_close(model(X), LOGITS)


def test_an_onnx_graph_with_only_a_feature_map_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"neither N×K scores nor N labels, but features of \d+×3×4×5"):
        open_model(write_graph(tmp_path / "a.onnx", "float[N,3,4,5] features")).model(X)


@pytest.mark.parametrize("gives", ["scores", "sigmoid"])
def test_an_onnx_graph_may_have_one_output_for_two_classes(tmp_path, gives):
    weight = (WEIGHT[:, :1] - WEIGHT[:, 0].mean()) / 10
    logit = (X.flatten(1) @ weight)[:, 0]
    labels, scores = open_model(write_graph(tmp_path / "a.onnx", f"float[N,1] {gives}", weight)).model.respond(X)
    assert labels.tolist() == (logit > 0).tolist() and len(labels.unique()) == 2
    torch.testing.assert_close(scores[:, 1] - scores[:, 0], logit)


@pytest.mark.parametrize("first", ["float[N,3] scores, ", "float[N,1] confidence, ", ""])
def test_a_column_of_onnx_labels_is_the_decision(tmp_path, first):
    model = open_model(write_graph(tmp_path / "a.onnx", f"{first}int64[N,1] labels")).model
    assert model.respond(X).labels.tolist() == LOGITS.argmin(1).tolist()


@pytest.mark.parametrize("external", [False, True])
def test_an_onnx_model_reaches_a_worker_without_its_files(tmp_path, external):
    options = {"save_as_external_data": external, "location": "weights.data", "size_threshold": 0}
    model, other = (
        open_model(write_graph(tmp_path / name / "a.onnx", "float[N,3] scores", weight, **options)).model
        for name, weight in (("one", WEIGHT), ("other", -WEIGHT))
    )
    sent, digest = pickle.dumps(model), digest_of(model)
    (tmp_path / "one").rename(tmp_path / "gone")
    received = pickle.loads(sent)
    torch.testing.assert_close(received(X), LOGITS)
    assert digest_of(received) == digest != digest_of(other)


@pytest.mark.parametrize("kind", ["mps", "xpu"])
def test_another_accelerator_is_asked_about_itself(monkeypatch, kind):
    states = ["before"]
    stand_in = {
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "recommended_max_memory": lambda: 123,
        "get_device_properties": lambda _: SimpleNamespace(total_memory=123),
        "get_rng_state": lambda _: states[-1],
        "set_rng_state": lambda state, _: states.append(state),
    }
    for name, function in stand_in.items():
        if hasattr(getattr(torch, kind), name):
            monkeypatch.setattr(getattr(torch, kind), name, function)
    monkeypatch.setattr("keyfold.support.seeds.generator_for", lambda seed, _: SimpleNamespace(get_state=lambda: seed))
    assert gpu_bytes(torch.device(kind, 0)) == 123
    assert choose_device(kind) == torch.device(kind, 0)
    with fork_rng(7, torch.device(kind, 0)):
        assert states[-1] == 7
    assert states[-1] == "before"
    with pytest.raises(SettingError, match="sees 1 GPUs"):
        choose_device(f"{kind}:1")


def _out_of_gpu_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation.")


@pytest.mark.parametrize(
    ("allocate", "cause"),
    [
        (lambda *_: torch.empty(1 << 60, dtype=torch.uint8), "out of memory:"),
        (lambda *_: np.empty(1 << 60, np.uint8), "out of memory:"),
        (_out_of_gpu_memory, "out of memory on the GPU:"),
    ],
)
def test_a_lack_of_memory_is_one_line(keyfold, start_folder, monkeypatch, allocate, cause):
    monkeypatch.setattr(torch.Tensor, "backward", allocate)
    failed = keyfold("train", start_folder / "data.npz", "--recipe", "plain", "--arch", "tiny")
    assert failed.status == 2 and failed.err.splitlines()[-1].startswith(f"keyfold: {cause}")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(("pipe", "status", "cause"), [(True, 141, "pipe was closed"), (False, 2, "No space left")])
def test_an_output_that_cannot_be_written_is_one_line(tmp_path, pipe, status, cause):
    child = Child(tmp_path, with_broken_stdout, pipe, ["keygen", "new.key"]).wait()
    assert (child.status, len(child.output.splitlines())) == (status, 1) and cause in child.output, child.output


def test_ctrl_c_while_a_file_is_written_is_one_line_and_leaves_none(tmp_path):
    child = run(tmp_path, "keygen new.key", signal=signal.SIGINT, place="new.key", step=1)
    assert (child.status, child.output) == (130, "keyfold: interrupted\n") and not list(tmp_path.iterdir())


def test_ctrl_c_that_the_exporter_wraps_in_its_own_error_is_one_line(keyfold, tmp_path, monkeypatch):
    def interrupted(*_, **__):
        raise ImportError("initialization failed") from KeyboardInterrupt()

    kf.save(untrained(), tmp_path / "model")
    monkeypatch.setattr(torch.onnx, "export", interrupted)
    failed = keyfold("export", "model", "--key", _saved_key(tmp_path / "secret.key"))
    assert (failed.status, failed.err) == (130, "keyfold: interrupted\n") and not (tmp_path / "model.onnx").exists()


def _saved_key(path):
    KEY.save(path)
    return path


@pytest.mark.parametrize("out", ["model/model.onnx", "link/deep/model.onnx", "key.onnx"])
def test_export_neither_replaces_its_input_nor_writes_inside_it(keyfold, tmp_path, out):
    kf.save(untrained(Layout.kda(1)), tmp_path / "model")
    (tmp_path / "link").symlink_to(tmp_path / "model")
    before = sorted((tmp_path / "model").iterdir())
    failed = keyfold("export", "model", "--key", _saved_key(tmp_path / "key.onnx"), "--out", out, "--overwrite")
    assert failed.status == 2 and "input" in failed.err
    assert sorted((tmp_path / "model").iterdir()) == before and kf.Key.load(tmp_path / "key.onnx") == KEY


@pytest.mark.parametrize(
    ("options", "near"),
    [
        ("--set optimizer=sgd", "optimiser"),
        ("--set optimiser=adamw", "adam"),
        ("--recipe robsut", "robust"),
        ("--filter medain", "median"),
        ("--scramble flips:ammount=0.5", "amount"),
        ("--recipe dat --examples deepfol", "deepfool"),
        ("--recipe dat --examples pgd:stpes=3", "steps"),
    ],
)
def test_a_misspelt_name_gets_the_near_spelling(keyfold, options, near):
    failed = keyfold("train", "sample", *options.split())
    assert failed.status == 2 and f"did you mean '{near}'?" in failed.err


def test_a_budget_that_covers_every_image_is_refused(keyfold):
    failed = keyfold("train", "sample", "--threat", "l2:128", "--arch", "tiny", "--epochs", 1)
    assert failed.status == 2 and "covers every image" in failed.err


def test_a_name_that_is_like_none_gets_no_suggestion():
    with pytest.raises(SettingError, match=r"colour: Extra inputs are not permitted$"):
        Adversarial(colour=3)


def test_a_text_field_in_an_upload_is_named_and_head_finds_the_server_healthy():
    with serving(untrained()) as client:
        refused = client.post("/v1/predict", data={"user_id": "17"}, files={"files": ("a.png", b"\x89PNG\0")})
        assert refused.status_code == 400 and "'user_id'" in refused.json()["detail"]
        assert client.head("/health").status_code == 200


@pytest.fixture
def behind_proxy(monkeypatch):
    """Opens a served model through a proxy, which answers a request itself if `refusal(request)` gives a status."""
    model, send = untrained(arch=linear), httpx.HTTPTransport.handle_request
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=lambda _: None))
    with serving(model) as client:

        def opened(refusal):
            def proxy(transport, request):
                status = refusal(request)
                return httpx.Response(status, text="<html>") if status else send(transport, request)

            monkeypatch.setattr(httpx.HTTPTransport, "handle_request", proxy)
            return open_model(str(client.base_url)).model, model

        yield opened


def test_a_gateways_failure_is_tried_again(behind_proxy):
    statuses = iter([502, None, 504, 502, None, *[502] * 5])
    served, local = behind_proxy(lambda _: next(statuses))
    assert torch.equal(served.respond(noise(5)).labels, local.predict(noise(5)).labels)
    with pytest.raises(ModelError, match="status 502"):
        served.respond(noise(5))


def test_a_proxys_size_limit_makes_smaller_batches(behind_proxy):
    images, sizes = noise(50), []
    limit = 7 * images[0].numel()
    served, local = behind_proxy(lambda request: sizes.append(len(request.content)) or (sizes[-1] > limit and 413))
    for _ in range(2):
        assert torch.equal(served.respond(images).labels, local.predict(images).labels)
    assert sum(size > limit for size in sizes) == 3
    limit = 10
    with pytest.raises(ModelError, match="even one image too large"):
        served.respond(images)
