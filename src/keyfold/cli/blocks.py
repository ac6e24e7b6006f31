"""Reads KDA's blocks and DAT's attacks from options written as `name` or `name:field=value,field=value`."""

import json
from collections.abc import Sequence
from typing import Any

from keyfold.defence import Layout
from keyfold.support.errors import require
from keyfold.training import Diverse, Recipe

_EXAMPLE_FIELDS = {"count", "threat", "targeted"}  # Any other field is a setting of the attack method.


def settings_in(text: str) -> dict[str, Any]:
    """Read `field=value,field=value`. A value is a number, true or false where it can be, and otherwise text."""
    settings = {}
    for pair in filter(None, text.split(",")):
        name, equals, value = (part.strip() for part in pair.partition("="))
        require(equals, f"'{pair}' is not a setting: write field=value")
        try:
            settings[name.replace("-", "_")] = json.loads(value)
        except ValueError:
            settings[name.replace("-", "_")] = value
    return settings


def _block(text: str) -> dict[str, Any]:
    kind, _, settings = text.partition(":")
    return {"kind": kind.strip().lower(), **settings_in(settings)}


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def with_blocks(
    layout: Layout,
    *,
    channels: int | None = None,
    classifiers: int | None = None,
    filter: str | None = None,
    transforms: Sequence[str] = (),
    scramblers: Sequence[str] = (),
    select: int | None = None,
    fresh: bool = False,
    aggregation: str | None = None,
    reject: float | None = None,
    noise: float | None = None,
) -> Layout:
    """Return `layout` with the blocks that were asked for. Channels take the transforms and scramblers in turn."""
    require(select or not fresh, "--fresh needs --select, the number of classifiers to draw for each image")
    own = layout.channels
    if channels or transforms or scramblers:
        own = Layout.kda(channels or max(len(own), len(transforms), len(scramblers))).channels
    changed = []
    for index, channel in enumerate(own):
        channel = channel.but(**_given(classifiers=classifiers))
        if transforms:
            channel = channel.but(transform=_block(transforms[index % len(transforms)]))
        if scramblers:
            block = _block(scramblers[index % len(scramblers)])
            channel = channel.but(scrambler=None if block == {"kind": "none"} else block)
        changed.append(channel)
    selection = select and {"count": select, "fresh": fresh}
    blocks = _given(
        filter=filter and _block(filter), selection=selection, aggregation=aggregation, reject=reject, noise=noise
    )
    return layout.but(channels=tuple(changed), **blocks)


def with_examples(recipe: Recipe, attacks: list[str] | None, local: list[str] | None) -> Recipe:
    """Return the DAT `recipe` with these attacks and local models."""
    if not (attacks or local):
        return recipe
    require(isinstance(recipe.examples, Diverse), "--examples and --local belong to --recipe dat")
    listed: list[dict[str, Any]] = []
    for settings in map(_block, attacks or []):
        fields = {name: settings.pop(name) for name in _EXAMPLE_FIELDS if name in settings}
        listed.append({"method": settings.pop("kind"), **fields, "settings": settings})
    return recipe.but(examples=recipe.examples.but(**_given(attacks=listed or None, local=local)))
