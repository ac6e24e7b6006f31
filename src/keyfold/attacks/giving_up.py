"""When an attack may stop early on an image that it is not going to break."""

from dataclasses import dataclass

import torch
from torch import Tensor

from keyfold.core.search import Search, State

_PLATEAU = 0.01  # An image is on a plateau until its margin has fallen by this share of what is left.
_LINEAR_ERROR = 3  # A safety factor on the fall in margin that the gradient predicts.


class Progress(State):
    """The state of an attack that may give up. `Patience` maintains these fields."""

    first_margin: Tensor
    least_margin: Tensor
    earlier_margin: Tensor  # The least margin one window ago.
    gain: Tensor  # By how much it fell in the last window.


@dataclass(frozen=True)
class Patience:
    """Gives up on an image only if all of these hold.

    1. The margin fell little faster in the last `window` steps than in the window before.
    2. At that pace it would not reach 0 in the steps that are left.
    3. The margin exceeds `reserve` times its fall so far (scaled by the share of steps left), plus a multiple of the
       largest fall that the gradient predicts within the budget.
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
        possible_fall = self.reserve * (1 - step / steps) * progress
        if gradient is not None:
            threat, centre = search.threat, search.threat.identity(search.origin)
            corner = centre.add(threat.steepest(gradient, centre), alpha=threat.radius)
            predicted = (gradient * (threat.project(search.origin, corner) - state.point)).flatten(1).sum(1)
            possible_fall = possible_fall + _LINEAR_ERROR * predicted.clamp_min(0)
        hopeless: Tensor = slowing & (least > possible_fall) & (least > gain * (steps - step) / self.window)
        return hopeless
