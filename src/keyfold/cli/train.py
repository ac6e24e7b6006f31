"""`keyfold train`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

import keyfold as kf
from keyfold.cli import options
from keyfold.support.errors import require
from keyfold.support.progress import note


def _block(text: str, *names: str, panel: str = "KDA's blocks (see docs/kda.md)") -> Any:
    return Option(*names, help=text, rich_help_panel=panel)


def train(
    context: Context,
    data: options.DataArgument,
    out: Annotated[Path, Option(help="The folder for the bundle.")] = Path("model"),
    recipe: Annotated[str, Option(help="robust, certified, kda, dat, pgd or plain.")] = "robust",
    threats: options.Threats = None,
    strength: Annotated[
        float | None,
        Option(help="Below 1, attack only this share of the images, for clean accuracy. Above 1, scale the budget."),
    ] = None,
    arch: Annotated[
        str | None,
        Option(help="By default chosen from the data. tiled, resnet18 and more; timm:NAME, hf:NAME, file.py:factory."),
    ] = None,
    pretrained: Annotated[
        bool | None, Option(help="Start from ImageNet weights, which are downloaded once. On for photographs.")
    ] = None,
    minutes: Annotated[float | None, Option(help="Train for as many epochs as fit into this time.")] = None,
    log: Annotated[Path | None, Option(metavar="FILE.csv", help="Write each epoch's loss and accuracies here.")] = None,
    epochs: Annotated[
        int | None, Option(min=1, help="By default it follows the recipe and the size of the data.")
    ] = None,
    tone: Annotated[
        bool | None,
        Option(help="Learn a tone curve. On in robust when it trains from scratch, except in L2."),
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="FIELD=VALUE", help="Any field of the recipe, such as distort=0.")
    ] = None,
    size: options.Size = None,
    key: options.KeyFile = None,
    seed: Annotated[
        int | None, Option(help="Makes the run repeatable, also for an attacker. By default secret.")
    ] = None,
    device: options.Device = None,
    ray: options.Ray = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a model that is in the folder already.")] = False,
    allow_chance: Annotated[bool, Option("--allow-chance", help="Keep a model that has learned nothing.")] = False,
    channels: Annotated[int | None, _block("The number of keyed channels, with any recipe.")] = None,
    classifiers: Annotated[int | None, _block("The number of networks in each channel.")] = None,
    filter: Annotated[str | None, _block("none, outliers, median, mean or autoencoder.")] = None,
    transforms: Annotated[
        list[str] | None, _block("identity, dct, dft, dwt, projection or learnable. May repeat.", "--transform")
    ] = None,
    scramblers: Annotated[
        list[str] | None,
        _block(
            "flips, secret-bands, permutation, sampling, noise or none, as flips:bands=VH,amount=0.5. May repeat.",
            "--scramble",
        ),
    ] = None,
    select: Annotated[int | None, _block("Let only this many networks answer, chosen by the key.")] = None,
    fresh: Annotated[bool, _block("Choose them afresh for each query.", "--fresh")] = False,
    aggregation: Annotated[str | None, _block("probabilities, logits, vote or learned.")] = None,
    joint_epochs: Annotated[int | None, _block("Then tune all networks together for this many epochs.")] = None,
    reject: Annotated[float | None, _block("The share of clean images that the model may decline, as 0.02.")] = None,
    noise: Annotated[float | None, _block("The deviation of fresh noise on each query, as 0.05.")] = None,
    examples: Annotated[
        list[str] | None, _block("An attack, as fgsm:count=1000 or cw:threat=l2,confidence=5. May repeat.", panel="DAT")
    ] = None,
    local: Annotated[list[str] | None, _block("The network of a local model. May repeat.", panel="DAT")] = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    """Train a hardened classifier and save it as a bundle. Run it again to go on after an interruption."""
    from keyfold.cli.blocks import settings_in, with_blocks, with_examples
    from keyfold.data.inputs import check_outside, check_outside_images
    from keyfold.models.architecture import is_architecture
    from keyfold.models.bundle import key_path
    from keyfold.models.resumable import check_destination, train_plan
    from keyfold.models.training import open_plan
    from keyfold.support.devices import choose_device
    from keyfold.training import recipe_for
    from keyfold.training.history import EpochLog

    require(channels is None or channels > 0, f"--channels must be 1 or more, not {channels}")
    chosen = recipe_for(recipe, threats=threats, strength=strength, epochs=epochs, joint_epochs=joint_epochs, tone=tone)
    chosen = recipe_for(chosen, pretrained=pretrained)
    layout = with_blocks(chosen.layout, **options.given_for(with_blocks, context))
    chosen = with_examples(chosen.but(layout=layout), examples, local).but(**settings_in(",".join(settings or ())))
    where, secret = choose_device(device), key and kf.Key.load(key)
    check_destination(out, overwrite=overwrite)
    outputs = [out, key_path(out)] if chosen.layout.keyed and not key else [out]
    if log:
        clash = any(log.resolve().is_relative_to(output.resolve()) for output in outputs)
        require(not clash, f"the folder {out} holds the model alone: put the log beside it")
        outputs.append(log)
    check_outside(outputs, [data, weights, key])
    on_epoch = EpochLog(log) if log else None
    with kf.show_progress(), kf.cluster(ray, device):
        plan = open_plan(
            data, chosen, arch, size=size, weights=weights, mean=mean, std=std, device=where, minutes=minutes
        )
        check_outside_images(outputs, data, plan.data)
        if not threats:
            note(f"No --threat was given, so it is {chosen.threats[0]}.")
        model = train_plan(
            plan,
            out=out,
            key=secret,
            seed=seed,
            device=where,
            minutes=minutes,
            on_epoch=on_epoch,
            overwrite=overwrite,
            allow_chance=allow_chance,
        )
    print(f"Saved the model in {out}.")
    if len(val := plan.data.val):
        right = model.predict(val.images).labels == val.labels
        print(f"Clean accuracy on {len(val):,} validation images: {float(right.float().mean()):.1%}")
    again = {"--arch": is_architecture(arch or "") and arch, "--weights": weights, "--key": key}
    words = [str(word) for option in again.items() if option[1] for word in option]
    print(f"To learn how robust it is: {shlex.join(['keyfold', 'audit', str(out), data, *words])}")
