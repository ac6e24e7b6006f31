"""Data sets on the Hugging Face hub, read from their Parquet files. No code from the hub is run."""

import json
import os
import re
from pathlib import Path
from typing import Any

from keyfold.core.errors import DataError, needs_extra
from keyfold.core.files import cache_folder, write_atomic
from keyfold.core.progress import note, progress
from keyfold.data.readers.parquet import read_parquet, shard_split
from keyfold.data.source import Source, listed, reading

SHORT_NAMES = {"mnist": "ylecun/mnist", "fashion-mnist": "zalando-datasets/fashion_mnist", "cifar10": "uoft-cs/cifar10"}

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/([\w.-]+))?", re.ASCII)
_CONVERTED = "refs/convert/parquet"  # where the hub puts its own conversion of other formats


def _configuration(file: str) -> str:
    folders = [part for part in Path(file).parts[:-1] if shard_split(Path(part)) is None]
    return folders[-1] if folders else ""


def _choose(files: list[str], repository: str, wanted: str | None) -> list[str]:
    configurations = sorted({_configuration(file) for file in files})
    if wanted not in configurations and (wanted or len(configurations) > 1):
        raise DataError(f"name a part of this data set, as hf:{repository}/PART; it has {listed(configurations, 10)}")
    files = [file for file in files if wanted in (None, _configuration(file))]
    in_splits = [file for file in files if shard_split(Path(file)) is not None]
    if 0 < len(in_splits) < len(files):
        note(f"Passed over {listed(sorted(set(files) - set(in_splits)))}: not train, validation or test.")
    return in_splits or files


def _download(api: Any, repository: str, wanted: str | None, cache: Path) -> tuple[Path, list[Path]]:
    for revision in (None, _CONVERTED):
        info = api.dataset_info(repository, revision=revision, timeout=30)
        if files := [file.rfilename for file in info.siblings or [] if file.rfilename.endswith(".parquet")]:
            break
    else:
        raise DataError(f"hf:{repository} has no Parquet files")
    files = _choose(files, repository, wanted)
    paths = []
    with progress(f"Downloading {repository}", len(files)) as advance:
        for file in files:
            path = Path(api.hf_hub_download(repository, file, repo_type="dataset", revision=info.sha, cache_dir=cache))
            _check_download(path)
            paths.append(path)
            advance(1)
    return paths[0].parents[len(Path(files[0]).parts) - 1], paths


def _check_download(path: Path) -> None:
    """Keep no file that is not Parquet, such as a proxy's error page, so that the next run fetches it again."""
    import pyarrow.parquet as pq

    try:
        with reading(path, "Parquet"):
            pq.read_metadata(path)
    except DataError:
        path.resolve().unlink(missing_ok=True)
        path.unlink(missing_ok=True)
        raise


def _last_download(record: Path) -> tuple[Path, list[Path]] | None:
    try:
        root, *files = map(Path, json.loads(record.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return (root, files) if files and all(file.is_file() for file in files) else None


def read_hub(name: str) -> Source:
    """Read `OWNER/NAME` or `OWNER/NAME/PART`. Where the hub does not answer, the last whole download is used."""
    match = _NAME.fullmatch(SHORT_NAMES.get(name, name))
    if not match:
        raise DataError(f"a data set on the hub is named hf:OWNER/NAME, not hf:{name}")
    with needs_extra("hub"):
        from huggingface_hub import HfApi
        from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    cache = cache_folder("hub")
    record = cache / f"{match[0].replace('/', '--')}.json"
    try:
        root, files = _download(HfApi(endpoint=os.environ.get("HF_ENDPOINT")), match[1], match[2], cache)
    except DataError:
        raise
    except RevisionNotFoundError:
        raise DataError(f"hf:{match[1]} has no Parquet files") from None
    except RepositoryNotFoundError:
        raise DataError(
            f"the hub has no data set {match[1]} that you may read: check its name, or set HF_TOKEN"
        ) from None
    except Exception as error:  # The hub's client has changed its HTTP library, and with it these types.
        reason = str(error).partition("\n")[0] or type(error).__name__
        if not (last := _last_download(record)):
            raise DataError(f"cannot download hf:{match[0]}: {reason}") from None
        note(f"Using the last download of {match[0]}, since the hub did not answer: {reason}")
        root, files = last
    else:
        write_atomic(record, json.dumps([str(path) for path in (root, *files)]).encode())
    return read_parquet(root, files)
