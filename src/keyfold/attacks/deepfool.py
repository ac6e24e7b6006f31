"""Steps to the nearest linearised boundary."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.attacks.base import Attack
from keyfold.core.images import per_image
from keyfold.core.losses import Goal
from keyfold.core.search import Search
from keyfold.core.threats import TINY, feasible


@dataclass(frozen=True)
class DeepFool(Attack):
    """DeepFool (Moosavi-Dezfooli et al., 2016): a small change in few steps. L2 and L∞, untargeted.

    The change is stretched by the share `overshoot`. A step weighs the `candidates` likeliest wrong classes, at one
    backward pass each, however many classes the model has.

        kf.attack(model, x, y, kf.L2(), DeepFool())
    """

    steps: int = 50
    overshoot: float = 0.02
    candidates: int = 4

    norms = ("l2", "linf")
    minimal = True
    targeted = False

    def run(self, search: Search) -> None:
        threat, rows = search.threat, search.begin()
        rows.point = search.origin
        for step in range(self.steps):
            probe = search.gradient(rows.point, self._leads, offer=False)
            gradients = feasible(probe.gradient, rows.point[:, None])
            slopes = threat.slope(gradients.flatten(0, 1)).view(len(search), -1)
            # The floor grows, so that an image stuck just short of the real decision gets across.
            gaps = probe.loss.abs() + 1e-4 * 1.3**step * probe.logits.std(1, keepdim=True)
            distance, nearest = torch.where(slopes > TINY, gaps / slopes, math.inf).min(1)
            gradient = gradients[torch.arange(len(search), device=nearest.device), nearest]
            length = per_image(distance.nan_to_num(0, 0), gradient) * (1 + self.overshoot)
            rows.point = (rows.point + length * threat.steepest(gradient, rows.point)).clamp(0, 1)
            if not search.retire(search.query(rows.point).fooled | ~distance.isfinite()):
                return

    def _leads(self, logits: Tensor, goal: Goal) -> Tensor:
        return logits.gather(1, goal.rivals(logits.detach(), self.candidates)) - logits.gather(1, goal.labels[:, None])
