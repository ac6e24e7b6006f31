"""When an attack may stop early on an image that it is not going to break."""

from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.core.search import Search, State

_PLATEAU = 0.01
_LINEAR_ERROR = 3


class Progress(State):
    """The state of an attack that may give up. `Patience` keeps all but `point`."""

    point: Tensor
    first_margin: Tensor
    least_margin: Tensor
    earlier_margin: Tensor  # The least margin one window ago.
    gain: Tensor  # By how much it fell in the last window.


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
        self, search: Search, state: Progress, margin: Tensor, step: int, steps: int, gradient: Tensor | None
    ) -> Tensor | None:
        """Mark the images to give up on. Call it at every step, with the gradient at `state.point` if there is one."""
        if not search.stop_early or search.oracle.randomised:
            return None
        if step == 0:
            state.first_margin = state.least_margin = state.earlier_margin = margin
            state.gain = torch.zeros_like(margin)
        least = state.least_margin = torch.minimum(state.least_margin, margin)
        if step == 0 or step % self.window:
            return None
        gain, progress = state.earlier_margin - least, state.first_margin - least
        # On a plateau, as saturated units make, neither the pace nor the gradient says what lies beyond.
        slowing = (gain <= 1.1 * state.gain) & (progress > _PLATEAU * least)
        state.earlier_margin, state.gain = least, gain
        hope = self.reserve * (1 - step / steps) * progress
        if gradient is not None:
            threat, centre = search.threat, search.threat.identity(search.origin)
            corner = centre.add(threat.steepest(gradient, centre), alpha=threat.radius)
            promise = (gradient * (threat.project(search.origin, corner) - state.point)).flatten(1).sum(1)
            hope = hope + _LINEAR_ERROR * promise.clamp_min(0)
        hopeless: Tensor = slowing & (least > hope) & (least > gain * (steps - step) / self.window)
        return hopeless
