"""The attackers who lack the weights: those who transfer examples from surrogates, and those who query the model."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from keyfold.attacks.base import Stage, stages_of
from keyfold.core.oracle import SAMPLE, Access, open_oracle
from keyfold.core.victim import Model, Victim
from keyfold.evaluation.runner import AuditShard, Earlier
from keyfold.evaluation.suites import transfer_stages
from keyfold.models.surrogates import Surrogates
from keyfold.support.errors import ModelError

# A random front, such as a guessed key, is averaged over so many samples in each step.
_EOT_SAMPLES = 3


class _MeanLogits(Victim):
    """The mean logits of several models, each through the gradient `path` named or its best, behind `front`."""

    def __init__(
        self, models: list[Victim], shard: AuditShard, path: str | None = None, front: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.models, self.front = nn.ModuleList(models), (front or nn.Identity()).to(shard.oracle.device)
        self._device = shard.oracle.device
        offered = [(model.gradient_paths(shard.threat), model.device or self._device) for model in models]
        self._paths = [(paths.get(path or "", next(iter(paths.values()))), device) for paths, device in offered]

    @property
    def device(self) -> torch.device:
        """Where the images are. Each model stays on its own device."""
        return self._device

    def forward(self, images: Tensor) -> Tensor:
        seen = self.front(images)
        return torch.stack([path.logits(seen.to(device)).to(images.device) for path, device in self._paths]).mean(0)


def _adapted(surrogate: Model, sample: Tensor) -> Victim:
    with open_oracle(surrogate, sample, tune=False) as oracle:
        if oracle.traits.gradient == "none":
            raise ModelError("a surrogate must be differentiable: an ONNX file or a server cannot be one")
        return oracle.victim


def _ensembles(shard: AuditShard, surrogates: Surrogates) -> Iterator[tuple[str, _MeanLogits, tuple[Stage, ...]]]:
    """Yield each way to combine the surrogates: its name, its model, and the stages to run on it."""
    sample, effort = shard.images[:SAMPLE], shard.effort
    same, plain = (
        [_adapted(model, sample) for model in models] for models in (surrogates.same_recipe, surrogates.plain)
    )
    usual = transfer_stages(shard.suite, effort, both_losses=False)
    yield "same recipe", _MeanLogits(same, shard), transfer_stages(shard.suite, effort, both_losses=True)
    best, general = (next(iter(same[0].gradient_paths(threat))) for threat in (shard.threat, None))
    if general != best:
        yield f"same recipe, {general}", _MeanLogits(same, shard, general), usual
    for stage in {(one.attack, one.path): one for one in stages_of(same[0], shard.threat, effort.short)}.values():
        # A stage's choice of images and targets needs the model's margins, which this attacker cannot see.
        yield "same recipe", _MeanLogits(same, shard, stage.path), (Stage(stage.attack, stop_early=False),)
    if plain:
        yield "plain", _MeanLogits(plain, shard), usual
        yield "all surrogates", _MeanLogits(same + plain, shard), usual
    channels, height, width = sample.shape[1:]
    for name, front in shard.oracle.victim.surrogate_fronts((channels, height, width)).items():
        yield name, _MeanLogits(plain if front.plain and plain else same, shard, front=front.module), usual


def transfer(shard: AuditShard, surrogates: Surrogates) -> None:
    """Make examples on the surrogates, at the full budget, and try them on the model."""
    for name, ensemble, stages in _ensembles(shard, surrogates):
        with open_oracle(ensemble, shard.images, shard.seed) as opened:
            if opened.classes is not None and int(shard.labels.max()) >= opened.classes:
                raise ModelError(f"the surrogates know {opened.classes} classes, too few for these labels")
            oracle = opened.under(shard.threat, reduce=shard.effort.shortcuts)
            # Only success on the real model counts, so success on a random surrogate is not checked repeatedly.
            oracle.randomised, oracle.eot_samples = False, min(oracle.eot_samples, _EOT_SAMPLES)
            shard.run("transfer", stages, {name: oracle})


def query(shard: AuditShard, attacker: str, earlier: Earlier) -> None:
    """Run `score_queries`, `label_queries`, or `without_key`: label queries that start from transferred examples."""
    suite, scores = shard.suite, attacker == "score_queries"
    method = suite.score_attack(shard.effort.queries) if scores and suite.score_attack else suite.label_attack
    assert method is not None
    start, name = (shard.results["transfer"].examples, "from transfer") if attacker == "without_key" else (None, "")
    oracle = shard.oracle.limited(Access.SCORES if scores else Access.LABELS)
    paths = {name: oracle.with_rough_labels() if shard.effort.shortcuts and method.takes_rough_labels else oracle}
    # What label queries broke counts for score queries too, but is tried again to learn at what cost.
    robust = shard.still_robust(attacker)
    if attacker == "without_key":
        robust = shard.still_robust("transfer") & earlier.left_by_labels
    # Of the images that resisted the white-box attacker, try a sample. If any of it breaks, try all the rest.
    resisted = robust & earlier.resisted
    shard.suspects = lambda: earlier.suspect
    checked = shard.sample(resisted)
    shard.run_stage(attacker, Stage(method), robust & ~resisted | checked, paths, start)
    if (shard.results[attacker].fooled[checked] > 0.5).any():
        shard.run_stage(attacker, Stage(method), resisted & ~checked, paths, start)
