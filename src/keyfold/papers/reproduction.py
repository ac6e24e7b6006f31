"""Runs one paper's experiments on one data set, in a folder from which an interrupted run resumes."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from keyfold import __version__
from keyfold.data import Data, load_data
from keyfold.data.inputs import check_outside, check_outside_images
from keyfold.defence import Key
from keyfold.evaluation.report import HTML, JSON, ReportFolder, html
from keyfold.models.identity import digest_of
from keyfold.nets import architecture_for
from keyfold.papers import dat, kda
from keyfold.papers.lab import Lab
from keyfold.papers.published import DATASETS, recognise
from keyfold.papers.results import Reproduction, Setting, Table
from keyfold.papers.scales import DatScale, KdaScale, dat_scales, kda_scales
from keyfold.support.devices import Device, choose_device
from keyfold.support.errors import DataError, OutputError, require
from keyfold.support.files import PathLike, is_partial, write_atomic
from keyfold.support.images import shape_text
from keyfold.support.progress import note
from keyfold.support.seeds import derive_seed

_PRIVATE = "private"
_SCALES = ("laptop", "gpu", "paper")
_PAPERS = {
    "kda": "Taran, Rezaeifar, Holotyak and Voloshynovskiy, “Machine learning through cryptographic glasses: "
    "combating adversarial attacks by key-based diversified aggregation”, 2020",
    "dat": "Kwon and Lee, “Diversity Adversarial Training against Adversarial Attack on Deep Neural Networks”, 2021",
}


class _ReproductionFolder(ReportFolder):
    kind = "reproduction"
    json_keys = ("keyfold", "paper", "tables")

    def owns_subfolder(self, folder: Path) -> bool:
        """The run's key marks `private/` as keyfold's, and `_run_key` reads it before anything is written there."""
        digest = folder / "run"
        if digest.exists() and not (digest.is_file() and re.fullmatch(b"[0-9a-f]{32}", digest.read_bytes())):
            return False
        return folder.name == _PRIVATE and ((folder / "run.key").exists() or all(map(is_partial, folder.iterdir())))


def reproduce(
    paper: str,
    data: Any,
    out: PathLike,
    *,
    scale: str | KdaScale | DatScale = "laptop",
    dataset: str | None = None,
    arch: str | None = None,
    epochs: int | None = None,
    limit: int | None = None,
    seed: int | None = None,
    device: Device = None,
) -> Reproduction:
    """Rerun a paper's experiments, and write `report.html` and `report.json` to `out` after each table.

    The run's key, models and examples stay in `out/private`. A later call reuses all that has not changed.

    Args:
        paper: `"kda"` or `"dat"`.
        data: A `Data`, or anything that `load_data` reads.
        out: A new folder, or that of an earlier reproduction.
        scale: `"laptop"`, `"gpu"`, `"paper"`, or settings from `keyfold.papers.scales`.
        dataset: Whose published figures to show: `"mnist"`, `"fashion-mnist"`, `"cifar10"`, or `"other"` for none.
            By default the data set is recognised.
        arch: A built-in network to use for every model instead.
        epochs: Trains every network for this long instead.
        limit: Attacks at most this many test images.
        seed: Fixes all randomness but the key's. By default it is secret, and the same for each run in `out`.
        device: By default the GPU if there is one.
    """
    require(paper in _PAPERS, f"there is no paper '{paper}'; choose kda or dat")
    require(dataset in (None, "other", *DATASETS), f"the data set must be one of {', '.join(DATASETS)} or other")
    require(limit is None or limit > 0, f"the limit must be 1 or more, not {limit}")
    require(not isinstance(scale, str) or scale in _SCALES, f"there is no scale '{scale}'; choose laptop, gpu or paper")
    changes = {"arch": arch and architecture_for(arch).name, "epochs": epochs}
    where, output = choose_device(device), _ReproductionFolder(out)
    output.check()
    data = _read(data, out)
    if not (len(data.test) and len(data.val)):
        raise DataError("a reproduction needs validation and test images, and this data is too small to give both")
    dataset = _dataset_of(data, dataset)
    module, scales_for = (kda, kda_scales) if paper == "kda" else (dat, dat_scales)
    scales = scales_for(data.preprocessing.shape)
    chosen = scales[scale] if isinstance(scale, str) else scale
    require(isinstance(chosen, type(scales["paper"])), f"these are not settings of the {paper.upper()} paper")
    settings = chosen.trained(**{name: value for name, value in changes.items() if value is not None})
    settings = settings.limited(min(len(data.test), limit or len(data.test)))
    published = scales["paper"].describe()
    report = Reproduction(
        keyfold=__version__,
        paper=paper,
        dataset=dataset,
        scale=scale if isinstance(scale, str) and settings == chosen else "custom",
        device=torch.cuda.get_device_name(where) if where.type == "cuda" else where.type.upper(),
        settings={
            name: Setting(paper=published.get(name, "none"), ours=ours) for name, ours in settings.describe().items()
        },
        notes=(*_data_notes(data, dataset), *module.NOTES),
    )
    private = output.path / _PRIVATE
    with output.claim():
        key = _run_key(private)
        fingerprints = [split.fingerprint for split in (data.train, data.val, data.test)]
        last_run, digest = private / "run", digest_of(settings, seed, *fingerprints).encode()
        if last_run.exists() and last_run.read_bytes() != digest:
            note("The data or settings differ from the last run's: only the work that they leave unchanged is reused.")
        write_atomic(last_run, digest, private=True)
        seed = derive_seed(0, key.derive("seed").check) if seed is None else seed
        lab = Lab(data, dataset, private, key, seed, where)
        for part in module.experiments(lab, settings):
            kind = "tables" if isinstance(part, Table) else "pictures"
            report = report.but(seconds=lab.seconds, passes=lab.passes, **{kind: (*getattr(report, kind), part)})
            _write(report, output)
        report = report.but(finished=True)
        _write(report, output)
    return report


def _read(source: Any, out: PathLike) -> Data:
    if not isinstance(source, str | os.PathLike):
        return source if isinstance(source, Data) else load_data(source)
    check_outside([out], [source])
    data = load_data(source)
    check_outside_images([out], source, data)
    return data


def _dataset_of(data: Data, named: str | None) -> str | None:
    if named not in DATASETS:
        return None if named else recognise(data)
    known, shape = DATASETS[named], data.preprocessing.shape
    if known.shape != shape:
        raise DataError(f"{known.title} has images of {shape_text(known.shape)}, but these are {shape_text(shape)}")
    return named


def _data_notes(data: Data, dataset: str | None) -> list[str]:
    notes = [f"The models train on {len(data.train):,} images; {len(data.val):,} more are kept for validation."]
    if dataset is None:
        return [*notes, "The papers do not use this data, so there are no published figures beside ours."]
    first = DATASETS[dataset].first_labels
    if tuple(data.test.labels[: len(first)].tolist()) != first:
        notes.append(
            "This copy of the data is not in the original order, so the first test images are not the paper's. "
            "If it was also re-encoded, as JPEG for instance, it has lost fine detail."
        )
    return notes


def _run_key(private: Path) -> Key:
    """Return the folder's key, made on the first run. Having one is what marks a folder as a reproduction's."""
    folder, path = private.parent, private / "run.key"
    if not path.exists():
        if (folder / JSON).exists():
            raise OutputError(f"{folder} has lost {path}; choose an empty or new folder")
        private.mkdir(mode=0o700, exist_ok=True)
        Key.generate().save(path)
    key = Key.load(path)
    private.chmod(0o700)
    return key


def _write(report: Reproduction, output: ReportFolder) -> None:
    title = f"{report.paper.upper()} on {DATASETS[report.dataset].title if report.dataset else 'other data'}"
    page = html.render("keyfold.papers", "reproduction.html", report=report, title=title, source=_PAPERS[report.paper])
    output.replace([(JSON, report.model_dump_json(indent=1).encode() + b"\n"), (HTML, page.encode())])
