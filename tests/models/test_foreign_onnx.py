import json
import pickle

import numpy as np
import pytest
import torch

import keyfold as kf
from keyfold.data import Preprocessing
from keyfold.models.identity import digest_of
from keyfold.models.opening import open_model
from keyfold.support.errors import ModelError

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randint(256, (7, 3, 4, 5), generator=GENERATOR) / 255
WEIGHT = torch.randn(60, 3, generator=GENERATOR)
LOGITS = X.flatten(1) @ WEIGHT


@pytest.fixture
def graph(tmp_path):
    def write(takes="float[N,3,4,5]", gives="float[N,3] scores", weight=WEIGHT, metadata=None):
        model = onnx.parser.parse_model(f"""
            <ir_version: 8, opset_import: ["": 17]>
            linear ({takes} images) => ({gives}) {{
                floats = Cast<to=1>(images)
                planes = Transpose<perm={[0, 3, 1, 2] if takes.endswith("3]") else [0, 1, 2, 3]}>(floats)
                rows = Flatten(planes)
                scores = MatMul(rows, weight)
                labels = ArgMin<axis=1, keepdims=0>(scores)
            }}""")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weight), "weight"))
        onnx.helper.set_model_props(model, metadata or {})
        onnx.save(model, path := tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx")
        return str(path)

    return write


@pytest.mark.parametrize("takes", ["float[N,3,4,5]", "float[1,3,4,5]", "float[3,3,4,5]", "double[N,4,5,3]"])
def test_any_layout_and_batch_size(graph, takes):
    opened = open_model(graph(takes))
    assert opened.preprocessing.shape == (3, 4, 5)
    torch.testing.assert_close(pickle.loads(pickle.dumps(opened.model))(X), LOGITS)


def test_bytes_in(graph):
    model = open_model(graph("uint8[N,4,5,3]", weight=WEIGHT / 255)).model
    assert model.eight_bit
    torch.testing.assert_close(model(X), LOGITS)


def test_mean_and_std(graph):
    torch.testing.assert_close(open_model(graph(), mean=[0.5], std=[0.25]).model(X), (4 * X.flatten(1) - 2) @ WEIGHT)


def test_the_graphs_own_labels_are_the_decision(graph):
    both = open_model(graph(gives="float[N,3] scores, int64[N] labels")).model.respond(X)
    alone = open_model(graph(gives="int64[N] labels")).model.respond(X)
    assert both.labels.tolist() == alone.labels.tolist() == LOGITS.argmin(1).tolist()
    assert alone.scores is None


def test_metadata_and_free_sizes(graph):
    assert open_model(graph("float[N,3,H,W]")).preprocessing is None
    stored = Preprocessing(channels=3, height=4, width=5, resize="squash")
    metadata = {"keyfold.classes": json.dumps(["a", "b", "é"]), "keyfold.preprocessing": stored.model_dump_json()}
    opened = open_model(graph(metadata=metadata))
    assert (opened.preprocessing, opened.classes) == (stored, ("a", "b", "é"))


def test_queries_break_it_and_gradients_are_refused(graph):
    model, labels = open_model(graph()).model, LOGITS.argmax(1)
    result = kf.attack(model, X, labels, kf.Linf(0.5), kf.attacks.Square(queries=200), seed=0)
    assert ((result.images.flatten(1) @ WEIGHT).argmax(1) != labels).all()
    with pytest.raises(kf.KeyfoldError, match="gradients"):
        kf.attack(model, X, labels, kf.Linf(0.5), kf.attacks.PGD())


def test_an_audit_runs_the_query_and_transfer_attackers(graph):
    twin = [lambda images: images.flatten(1) @ WEIGHT]
    report = kf.audit(open_model(graph()).model, (X, LOGITS.argmax(1)), kf.Linf(0.5), effort="quick", surrogates=twin)
    assert report.robust_accuracy["transfer"] == report.robust_accuracy["score_queries"] == 0
    assert list(report.not_run) == ["white_box"]


def test_two_graphs_are_told_apart(graph):
    first, same, other = (digest_of(open_model(graph(weight=weight)).model) for weight in (WEIGHT, WEIGHT, -WEIGHT))
    assert first == same != other


def test_mistakes_are_named(graph, tmp_path):
    with pytest.raises(ModelError, match="fails on images of 3×4×4"):
        open_model(graph()).model(X[..., :4])
    (tmp_path / "page.onnx").write_text("<html>Not found</html>")
    with pytest.raises(ModelError, match=r"page\.onnx.*web page"):
        open_model(str(tmp_path / "page.onnx"))
