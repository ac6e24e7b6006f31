import pytest
from data.hub_server import mock_hub
from data.writers import contents, expected, folders, parquet, pictures

from keyfold.data import load_data
from keyfold.support.errors import DataError

X, Y = pictures(30)
FILES = {
    "README.md": b"A data set",
    "plain_text/train-00000-of-00001.parquet": parquet(X[:24], Y[:24]),
    "plain_text/test-00000-of-00001.parquet": parquet(X[24:], Y[24:]),
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path) as server:
        server.repositories = {("owner/name", None): FILES}
        yield server


@pytest.mark.parametrize(
    ("name", "repository"),
    [
        ("hf:owner/name", "owner/name"),
        ("mnist", "ylecun/mnist"),
        ("fashion-mnist", "zalando-datasets/fashion_mnist"),
        ("cifar10", "uoft-cs/cifar10"),
    ],
)
def test_names_on_the_hub(hub, name, repository):
    hub.repositories = {(repository, None): FILES}
    data = load_data(name)
    assert contents(data, "train", "val") == expected(X[:24], Y[:24])
    assert contents(data, "test") == expected(X[24:], Y[24:])


def test_a_local_folder_comes_before_a_short_name(hub, tmp_path):
    folders(tmp_path / "mnist", X[:6], Y[:6])
    assert contents(load_data("mnist")) == expected(X[:6], Y[:6])


def test_files_are_fetched_once_and_serve_when_the_hub_is_down(hub):
    load_data("hf:owner/name")
    load_data("hf:owner/name")
    assert hub.downloads == 2
    hub.down = True
    assert contents(load_data("hf:owner/name")) == expected(X, Y)
    with pytest.raises(DataError, match="cannot download hf:owner/other"):
        load_data("hf:owner/other")


def test_other_formats_come_from_the_hubs_conversion(hub):
    hub.repositories = {("owner/name", None): {"loader.py": b"raise SystemExit"}}
    with pytest.raises(DataError, match="no Parquet files"):
        load_data("hf:owner/name")
    hub.repositories["owner/name", "refs/convert/parquet"] = {"default/train/0000.parquet": parquet(X, Y)}
    assert contents(load_data("hf:owner/name")) == expected(X, Y)


def test_one_of_several_parts_must_be_named(hub):
    hub.repositories["owner/name", None] = FILES | {"small/train.parquet": parquet(X[:9], Y[:9])}
    with pytest.raises(DataError, match="plain_text, small"):
        load_data("hf:owner/name")
    assert contents(load_data("hf:owner/name/small")) == expected(X[:9], Y[:9])


def test_an_error_page_is_named_and_not_kept(hub, cache):
    page = b"<html>Please log in</html>"
    hub.repositories["owner/name", None] = {"train.parquet": page}
    with pytest.raises(DataError, match=r"train\.parquet.*web page"):
        load_data("hf:owner/name")
    assert not [path for path in cache.rglob("*") if path.is_file() and path.read_bytes() == page]
    hub.repositories["owner/name", None] = {"train.parquet": parquet(X, Y)}
    assert contents(load_data("hf:owner/name")) == expected(X, Y)


@pytest.mark.parametrize(("name", "message"), [("hf:owner/typo", "no data set owner/typo"), ("hf:../x", "OWNER/NAME")])
def test_wrong_names(hub, name, message):
    with pytest.raises(DataError, match=message):
        load_data(name)
