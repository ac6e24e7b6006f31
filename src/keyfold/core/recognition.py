"""Recognises a model that was probed before, by the torch calls of one pass on one image.

New weights leave those calls as they were. Noise, rounding, a softmax or a cut in the gradient does not, wherever the
switch for it is kept. Whether batch norms may be folded can depend on the weights, so that is checked again.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from keyfold.core.adapter import Adapter, ModelTraits
from keyfold.core.passes import Passes, Tuning
from keyfold.core.probe import GradientCuts, watching_generators
from keyfold.core.shortcuts import SAME, Survey, agrees
from keyfold.core.victim import Victim

_MOST_REMEMBERED = 16  # Kinds of call, for each model.


class Probed(NamedTuple):
    """What probing and tuning found."""

    traits: ModelTraits
    tuning: Tuning


_probed: WeakKeyDictionary[nn.Module, dict[object, Probed]] = WeakKeyDictionary()


class Recognition:
    """Holds in `known` what an earlier call with the same `options` found out about the model, if any did."""

    def __init__(self, victim: Adapter, sample: Tensor, options: object) -> None:
        self._survey, self.known = Survey(), None
        self._name: object = None
        self._victim, self._sample = victim, sample
        # TorchScript hides its calls.
        if not isinstance(victim.model, nn.Module) or any(
            isinstance(part, torch.jit.ScriptModule) for part in victim.modules()
        ):
            return
        try:
            with (
                watching_generators(None, sample.device) as drew,
                torch.enable_grad(),
                GradientCuts() as cuts,
                self._survey,
            ):
                rows, _ = victim.raw_outputs(sample[:1].clone().requires_grad_())
        except Exception:  # The probe says why, or finds a batch that works.
            return
        finally:
            changed = victim.restore_buffers()
        self._rows = rows.detach().float()
        # Where a part of the gradient is cut off, the weights decide whether BPDA is better.
        cut = cuts.found and not isinstance(victim.model, Victim)
        if not (drew or changed or cut) and self._rows.isfinite().all():
            self._held = _probed.setdefault(victim.model, {})
            self._name = tuple(self._survey.calls), sample.shape, sample.device, options
            self.known = self._held.get(self._name)

    def restore_tuning(self, passes: Passes) -> bool:
        """Give `passes` the known tuning, and tell whether there is one that still suits the weights."""
        if self.known is None:
            return False
        passes.adopt(self.known.tuning, self._survey, self._sample)
        if not (self.known.tuning.folds and self._survey.norms):
            return True
        with passes.exact:
            return agrees(lambda image: self._victim.raw_outputs(image)[0], self._sample[:1], self._rows, SAME)

    def remember(self, probed: Probed) -> None:
        """Keep `probed` for later calls."""
        if self._name is not None:
            if len(self._held) >= _MOST_REMEMBERED:
                self._held.clear()
            self._held[self._name] = probed
