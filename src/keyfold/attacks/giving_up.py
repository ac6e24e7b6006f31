"""When an attack may stop early on an image that it is not going to break."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor

from keyfold.core.search import Search

_PLATEAU = 0.01
_LINEAR_ERROR = 3


@dataclass(frozen=True)
class Patience:
    """Gives up on an image only when every sign agrees that its margin will not reach 0.

    Progress is slowing, and its pace over the last `window` steps would fall short even if it lasted. So would
    `reserve` times the progress so far (less as the steps run out), plus three times the most that the gradient
    promises within the budget.
    """

    window: int
    reserve: float

    def exhausted(
        self, search: Search, rows: SimpleNamespace, margin: Tensor, step: int, steps: int, gradient: Tensor | None
    ) -> Tensor | None:
        """Mark the images to give up on. Call it at every step, with the gradient at `rows.point` if there is one."""
        if not search.stop_early or search.oracle.randomised:
            return None
        if step == 0:
            rows.first_margin = rows.least_margin = rows.earlier_margin = margin
            rows.gain = torch.zeros_like(margin)
        least = rows.least_margin = torch.minimum(rows.least_margin, margin)
        if step == 0 or step % self.window:
            return None
        gain, progress = rows.earlier_margin - least, rows.first_margin - least
        # On a plateau, as saturated units make, neither the pace nor the gradient says what lies beyond.
        slowing = (gain <= 1.1 * rows.gain) & (progress > _PLATEAU * least)
        rows.earlier_margin, rows.gain = least, gain
        hope = self.reserve * (1 - step / steps) * progress
        if gradient is not None:
            threat = search.threat
            corner = search.origin.add(threat.steepest(gradient, search.origin), alpha=threat.radius)
            promise = (gradient * (threat.project(search.origin, corner) - rows.point)).flatten(1).sum(1)
            hope = hope + _LINEAR_ERROR * promise.clamp_min(0)
        hopeless: Tensor = slowing & (least > hope) & (least > gain * (steps - step) / self.window)
        return hopeless
