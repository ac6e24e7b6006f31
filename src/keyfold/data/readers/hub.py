"""Data sets on the Hugging Face hub, read from their Parquet files. No code from the hub is run."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from keyfold.data.classes import resolve
from keyfold.data.readers.parquet import read_shards
from keyfold.data.readers.shards import Splits, choose_splits, configuration, declared_splits, infer_splits, is_shard
from keyfold.data.source import SPLIT_NAMES, Source, listed, reading
from keyfold.support.errors import DataError, first_line
from keyfold.support.files import cache_folder, write_atomic
from keyfold.support.progress import note, progress

SHORT_NAMES = {"mnist": "ylecun/mnist", "fashion-mnist": "zalando-datasets/fashion_mnist", "cifar10": "uoft-cs/cifar10"}

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/([\w.-]+))?", re.ASCII)
_CONVERTED = "refs/convert/parquet"  # where the hub puts its own conversion of other formats


def _entries(card: Mapping[str, Any], key: str) -> dict[str, Mapping[str, Any]]:
    """Return a section of a data set's card by configuration."""
    section = card.get(key) or []
    return {
        str(entry.get("config_name", "default")): entry
        for entry in (section if isinstance(section, list) else [section])
    }


def _choose(parts: Sequence[str], card: Mapping[str, Any], repository: str, wanted: str | None) -> str:
    marked = [name for name, entry in _entries(card, "configs").items() if entry.get("default")]
    for name in [wanted] if wanted else [*marked, "default", *(parts if len(parts) == 1 else ())]:
        if name in parts:
            return name
    raise DataError(f"name a part of this data set, as hf:{repository}/PART; it has {listed(sorted(parts), 10)}")


def _find(
    files: list[str], card: Mapping[str, Any], repository: str, wanted: str | None, *, converted: bool
) -> tuple[str, Splits]:
    """Choose a configuration, and return its name and the Parquet files of its splits."""
    if not converted and (configs := _entries(card, "configs")):
        part = _choose(list(configs), card, repository, wanted)
        return part, declared_splits(files, configs[part])
    if not files:
        return "", {}
    folders = {configuration(file) for file in files}
    if wanted == "default" and folders <= {"", "data"}:  # what `datasets` calls a configuration without a name
        wanted = None
    part = _choose(list(folders), card, repository, wanted)
    chosen = [file for file in files if configuration(file) == part]
    splits = infer_splits(chosen)
    if others := sorted(set(chosen).difference(*splits.values())):
        note(f"Passed over {listed(others)}: not train, validation or test.")
    return part, splits


def _check_classes(card: Mapping[str, Any], part: str, classes: Sequence[str] | None) -> None:
    """Match the classes that the card lists to the model's, so that a mismatch costs no download."""
    infos = _entries(card, "dataset_info")
    info = next(iter(infos.values())) if len(infos) == 1 else infos.get(part, {})
    kinds = [feature.get("dtype") for feature in info.get("features") or []]
    listings = [kind["class_label"].get("names") for kind in kinds if isinstance(kind, dict) and "class_label" in kind]
    if classes is not None and len(listings) == 1 and (names := listings[0]):
        names = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
        labels = np.arange(len(names))
        source = Source(torch.empty(0), labels, np.zeros_like(labels), tuple(map(str, names)))
        resolve(source, classes, for_audit=True, stored=True)


def _download(
    api: Any, repository: str, wanted: str | None, classes: Sequence[str] | None, cache: Path
) -> tuple[Path, dict[Path, int]]:
    card: Mapping[str, Any] = {}
    for revision in (None, _CONVERTED):
        info = api.dataset_info(repository, revision=revision, timeout=30)
        card = card or (info.card_data.to_dict() if info.card_data else {})
        shards = [file.rfilename for file in info.siblings or [] if is_shard(file.rfilename)]
        part, splits = _find(shards, card, repository, wanted, converted=revision is not None)
        if splits:
            break
    else:
        raise DataError(f"hf:{repository} has no Parquet files")
    _check_classes(card, part, classes)
    files = choose_splits(splits, f"hf:{repository}")
    counts = (f"{SPLIT_NAMES[split]} {count:,}" for split, count in sorted(Counter(files.values()).items()))
    note(f"Parquet files of hf:{repository}: {', '.join(counts)}.")
    paths = {}
    with progress(f"Downloading {repository}", len(files)) as advance:
        for file, split in files.items():
            path = Path(api.hf_hub_download(repository, file, repo_type="dataset", revision=info.sha, cache_dir=cache))
            _check_download(path)
            paths[path] = split
            advance(1)
    return path.parents[len(Path(file).parts) - 1], paths


def _check_download(path: Path) -> None:
    """Delete a download that is not Parquet, such as a proxy's error page, so that the next run fetches it again."""
    import pyarrow.parquet as pq

    try:
        with reading(path, "Parquet"):
            pq.read_metadata(path)
    except DataError:
        path.resolve().unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        raise


def _last_download(record: Path) -> tuple[Path, dict[Path, int]] | None:
    try:
        root, *entries = json.loads(record.read_bytes())
        if all(isinstance(entry, str) for entry in entries):  # Records up to version 0.3 hold no splits.
            relative = [Path(entry).relative_to(root).as_posix() for entry in entries]
            entries = list(choose_splits(infer_splits(relative), root).items())
        files = {Path(root, file): int(split) for file, split in entries}
    except (OSError, ValueError, TypeError):
        return None
    return (Path(root), files) if files and all(file.is_file() for file in files) else None


def read_hub(name: str, classes: Sequence[str] | None = None) -> Source:
    """Read `OWNER/NAME` or `OWNER/NAME/PART`. Where the hub does not answer, the last whole download is used."""
    match = _NAME.fullmatch(SHORT_NAMES.get(name, name))
    if not match:
        raise DataError(f"a data set on the hub is named hf:OWNER/NAME, not hf:{name}")
    from huggingface_hub import HfApi
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    cache = cache_folder("hub")
    record = cache / f"{match[0].replace('/', '--')}.json"
    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
    try:
        root, files = _download(api, match[1], match[2], classes, cache)
    except DataError:
        raise
    except RevisionNotFoundError:
        raise DataError(f"hf:{match[1]} has no Parquet files") from None
    except GatedRepoError:
        raise DataError(
            f"hf:{match[1]} is gated: accept its terms at {api.endpoint}/datasets/{match[1]}, "
            "and set HF_TOKEN to a token of the same account"
        ) from None
    except RepositoryNotFoundError:
        raise DataError(
            f"the hub has no data set {match[1]} that you may read: check its name, or set HF_TOKEN"
        ) from None
    except Exception as error:  # The hub's client has changed its HTTP library, and with it these types.
        reason = first_line(error) or type(error).__name__
        if not (last := _last_download(record)):
            raise DataError(f"cannot download hf:{match[0]}: {reason}") from None
        note(f"Using the last download of {match[0]}, since the hub did not answer: {reason}")
        root, files = last
    else:
        write_atomic(record, json.dumps([str(root), *((str(path), split) for path, split in files.items())]).encode())
    return read_shards(root, files)
