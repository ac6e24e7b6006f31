"""Training that resumes after an interruption, from checkpoints or in a bundle's folder."""

import os
import secrets
from contextlib import nullcontext
from pathlib import Path

import torch

from keyfold.defence import Key
from keyfold.defence.key import as_key
from keyfold.models.bundle import BundleFolder, check_vacant, key_path, load, save
from keyfold.models.identity import digest_of, plan_digest
from keyfold.models.manifest import CHECKPOINTS, MANIFEST
from keyfold.support.cache import mark_used, trim_cache
from keyfold.support.checkpoints import Checkpoints, discard_checkpoints
from keyfold.support.devices import Device, choose_device
from keyfold.support.errors import BundleError, ModelError
from keyfold.support.files import PathLike, cache_home, writing
from keyfold.support.progress import note
from keyfold.support.seeds import fresh_seed
from keyfold.training import Classifier
from keyfold.training.chance import check_learned
from keyfold.training.history import OnEpoch, reporting_epochs
from keyfold.training.planning import Plan
from keyfold.training.schedule import scheduled
from keyfold.training.trainer import run_training


def check_destination(folder: Path, *, overwrite: bool) -> None:
    """Raise `OutputError` if no training could be saved in `folder`. A model from an interrupted save is allowed."""
    check_vacant(folder, overwrite=overwrite or os.path.lexists(folder / CHECKPOINTS))


def train_plan(
    plan: Plan,
    *,
    out: PathLike | None = None,
    checkpoints: PathLike | None = None,
    key: Key | PathLike | None = None,
    seed: int | None = None,
    device: Device = None,
    overwrite: bool = False,
    allow_chance: bool = False,
    minutes: float | None = None,
    on_epoch: OnEpoch | None = None,
) -> Classifier:
    """Train `plan`, and save it as a bundle at `out` if that is given. `kf.train` and the command both end here.

    With `out` or `checkpoints`, the same call resumes after an interruption. A keyed recipe with no `key` then uses
    the one beside that folder, which is made if it is not there. Chance accuracy is an error, unless `allow_chance`.
    """
    where, secret = choose_device(device), None if key is None else as_key(key)
    bundle = None if out is None else Path(out)
    home = bundle / CHECKPOINTS if bundle else None if checkpoints is None else Path(checkpoints)
    if bundle:
        check_destination(bundle, overwrite=overwrite)
    with BundleFolder(bundle).locked(private=True) if bundle else nullcontext():
        if generated := secret is None and plan.recipe.layout.keyed:
            secret = _key_beside(bundle or home) if home else Key.generate()
        settings = secret and secret.check, seed, where.type, minutes
        work = home / digest_of(plan_digest(plan, where), *settings) if home else None
        saved = Checkpoints(work)
        if bundle:
            # A run that was cut off while saving may find its own model there.
            check_vacant(bundle, overwrite=overwrite or saved.read("saving") is not None)
        if home and work and any(home.glob("*")) and not work.exists():
            note("The data, settings or key differ from those of the interrupted run, so training starts afresh.")
        plan = scheduled(plan, where, minutes, saved)
        with reporting_epochs(on_epoch):
            model = run_training(plan, secret, _run_seed(saved, seed), where, saved)
        model.seeded, model.generated_key = seed is not None, secret if generated else None
        try:
            if not allow_chance:
                check_learned(model, plan.data)
        except ModelError:
            if home and work:  # The same call would otherwise resume from these weights.
                discard_checkpoints(home if bundle else work)
            raise
        if bundle:
            saved.write("saving", {})
            save(model, bundle, overwrite=True)
            discard_checkpoints(bundle / CHECKPOINTS)
    return model


def _kept_in(plan: Plan, home: Path, key: Key | None, seed: int, device: Device) -> Path:
    return home / digest_of(plan_digest(plan, choose_device(device)), key and key.check, seed)


def was_trained(plan: Plan, home: Path, *, key: Key | None, seed: int, device: Device = None) -> bool:
    """Tell whether `trained_once` would find a bundle."""
    return (_kept_in(plan, home, key, seed, device) / MANIFEST).exists()


def trained_once(plan: Plan, home: Path, *, key: Key | None, seed: int, device: Device = None) -> Classifier:
    """Return the model that `plan`, `key` and `seed` give, from a bundle under `home` if it was trained before.

    A second run that needs the same model waits for the first. A damaged bundle is trained again.
    """
    folder = _kept_in(plan, home, key, seed, device)
    output = BundleFolder(folder)
    with output.locked(private=True, wait=True):
        key = key if plan.recipe.layout.keyed else None
        # A poor surrogate is judged by the audit, and a paper's table shows a poor model as it is.
        model = _cached_model(output, plan, key, device) or train_plan(
            plan, out=folder, key=key, seed=seed, device=device, overwrite=True, allow_chance=True
        )
        if home.parent == cache_home():
            mark_used(folder, output.recognised())
            trim_cache(folder)
    return model


def _cached_model(output: BundleFolder, plan: Plan, key: Key | None, device: Device) -> Classifier | None:
    """Load the bundle in `output` if it is sound. If not, move aside the files there that keyfold did not write."""
    folder = output.path
    if (folder / MANIFEST).exists():
        function = getattr(plan.recipe.layout.filter, "function", None)
        try:
            return load(folder, key, arch=plan.architecture, filter=function, device=device)
        except BundleError as error:
            note(f"A kept model is trained again, as {error}.")
    with writing(folder):
        for name in output.survey()[1]:
            aside = (folder / name).rename(folder.with_name(f"{folder.name}-{secrets.token_hex(4)}-{name}"))
            note(f"Moved {name} to {aside}, as keyfold did not write it as it is.")
    return None


def _key_beside(folder: Path) -> Key:
    path = key_path(folder)
    if path.exists():
        note(f"Using the key in {path}.")
    else:
        Key.generate().save(path)
        note(f"Wrote a new key to {path}. Keep a copy: the model cannot be opened without it.")
    return Key.load(path)


def _run_seed(checkpoints: Checkpoints, seed: int | None) -> int:
    """Return the caller's seed, or else a secret one that is the same when the run resumes."""
    saved = checkpoints.read("seed")
    if saved is None:
        saved = {"seed": torch.tensor(fresh_seed())}
        checkpoints.write("seed", saved)
    return int(saved["seed"]) if seed is None else seed
