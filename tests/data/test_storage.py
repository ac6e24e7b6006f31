import multiprocessing
import os
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from data.writers import contents, encode, expected, folders, pictures, put

from keyfold.data import decoding, load_data, storage, workers
from keyfold.imaging import pixels
from keyfold.support.errors import DataError, OutputError

X, Y = pictures(45)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "MIN_CACHED_BYTES", 0)
    return folders(tmp_path, X, Y)


def is_mapped(array):
    while array is not None and not isinstance(array, np.memmap):
        array = getattr(array, "base", None)
    return array is not None


def test_workers_give_what_the_calling_process_gives(tmp_path):
    images, labels = pictures(3 * workers.MIN_PARALLEL)
    assert contents(load_data(folders(tmp_path, images, labels))) == expected(images, labels)


def test_the_file_that_crashes_a_worker_is_named(tmp_path, monkeypatch):
    folders(tmp_path / "photos", *pictures(workers.MIN_PARALLEL))
    culprit = str(sorted(tmp_path.rglob("*.png"))[37])

    def crashing(items, target):
        return os._exit(1) if culprit in items else pixels.read_many(items, target)

    monkeypatch.setattr(workers, "read_many", crashing)
    with pytest.raises(DataError, match=f"decoder stopped on {re.escape(culprit)}$"):
        load_data(tmp_path / "photos")


def test_a_daemon_process_decodes_by_itself(tmp_path, monkeypatch):
    images, labels = pictures(workers.MIN_PARALLEL)
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert contents(load_data(folders(tmp_path, images, labels))) == expected(images, labels)


def test_files_are_decoded_once_and_the_cache_cannot_be_spoilt(photos, monkeypatch):
    for split in vars(load_data(photos)).values():
        if hasattr(split, "images"):
            split.images.zero_()
    monkeypatch.delattr(pixels, "read_many")
    monkeypatch.delattr(workers, "read_many")
    assert contents(load_data(photos)) == expected(X, Y)


def test_the_cache_follows_changed_and_moved_files(photos, cache):
    load_data(photos)
    images, labels = X.copy(), Y.copy()
    images[0], labels[3] = 255 - X[0], 2
    put(photos / "cat/0.png", encode(images[0]))
    (photos / "cat/3.png").rename(photos / "dog/3.png")
    assert contents(load_data(photos)) == expected(images, labels)
    assert len(list(cache.rglob("*.pixels"))) == 1


def test_a_cut_cache_is_made_again(photos, cache):
    load_data(photos)
    (file,) = cache.rglob("*.pixels")
    file.write_bytes(file.read_bytes()[:100])
    assert contents(load_data(photos)) == expected(X, Y)


def test_nothing_is_cached_when_an_image_is_bad(photos, cache):
    put(photos / "dog/page.jpg", "<html>Not found</html>")
    with pytest.raises(DataError, match=r"page\.jpg"):
        load_data(photos)
    assert not [path for path in cache.rglob("*") if path.is_file() and path.stat().st_size]


def test_a_full_disk_is_refused_before_decoding(photos, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(OutputError, match="KEYFOLD_CACHE"):
        load_data(photos)


def test_large_data_is_mapped_and_the_same(photos, monkeypatch, cache):
    assert not is_mapped(storage.collect([bytes(1000)]))
    monkeypatch.setattr(storage, "HEAP_BYTES", 200)
    monkeypatch.setattr(storage, "CHUNK_BYTES", 300)
    assert is_mapped(storage.collect([bytes(1000)]))
    assert contents(load_data(photos)) == expected(X, Y)
    assert not list((cache / "scratch").iterdir())
