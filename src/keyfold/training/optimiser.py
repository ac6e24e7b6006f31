"""The optimisers behind one face, with a learning rate that follows the share of the run that is done."""

import torch
from torch import Tensor, nn

from keyfold.core.tuning import has_fast_bfloat16
from keyfold.training.recipe import Recipe

_WARM_UP = 0.1
_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 4
_SMALLEST_MATRIX = 16


def orthogonalised(matrices: Tensor) -> Tensor:
    """Return B×M×N matrices with every singular value moved close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if tall else matrices
    wide = wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-12)
    wide = wide.bfloat16() if has_fast_bfloat16(wide.device) else wide
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.mT if tall else wide


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024), scaled to take Adam's learning rates. PyTorch's own refuses convolutions."""

    def __init__(self, weights: list[nn.Parameter], rate: float, decay: float) -> None:
        shapes = dict.fromkeys(weight.shape for weight in weights)
        groups = [{"params": [weight for weight in weights if weight.shape == shape]} for shape in shapes]
        super().__init__(groups, {"lr": rate, "weight_decay": decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            gradients = torch.stack([weight.grad for weight in weights]).flatten(2)
            state = self.state[weights[0]]
            if not state:
                state["velocity"] = torch.zeros_like(gradients)
            velocity = state["velocity"].lerp_(gradients, 1 - _MOMENTUM)
            updates = orthogonalised(gradients.lerp_(velocity, _MOMENTUM))
            rate = group["lr"] * 0.2 * max(updates.shape[1:]) ** 0.5
            for weight, update in zip(weights, updates, strict=True):
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.reshape(weight.shape), alpha=rate)


class Optimiser:
    """Steps `parameters` as a settled recipe says."""

    def __init__(self, parameters: list[nn.Parameter], recipe: Recipe) -> None:
        assert recipe.learning_rate is not None
        self.rate, self.constant, decay = recipe.learning_rate, recipe.schedule == "constant", recipe.weight_decay
        self.parts: list[torch.optim.Optimizer] = []
        if recipe.optimiser == "sgd":
            self.parts.append(torch.optim.SGD(parameters, self.rate, _MOMENTUM, weight_decay=decay, nesterov=True))
            return
        matrices = {p: None for p in parameters if p.ndim > 1}
        # The first layer and the head are better served by Adam, as are biases and gains.
        inner = [p for p in list(matrices)[1:-1] if min(len(p), p[0].numel()) >= _SMALLEST_MATRIX]
        turned = dict.fromkeys(inner if recipe.optimiser == "muon" else [])
        groups = [
            {"params": [p for p in matrices if p not in turned], "weight_decay": decay},
            {"params": [p for p in parameters if p not in matrices], "weight_decay": 0.0},
        ]
        self.parts.append(torch.optim.AdamW(groups, self.rate, fused=True))
        if turned:
            self.parts.append(Muon(inner, self.rate, decay))

    def step(self, phase: float) -> None:
        """Apply the gradients and clear them. The rate rises over the first tenth of the run, then falls to 0."""
        share = 1.0 if self.constant else min(phase / _WARM_UP, (1 - phase) / (1 - _WARM_UP))
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = self.rate * share
            part.step()
            part.zero_grad()

    def _slots(self) -> dict[str, tuple[torch.optim.Optimizer, Tensor]]:
        pairs = [(part, weight) for part in self.parts for group in part.param_groups for weight in group["params"]]
        return {str(number): pair for number, pair in enumerate(pairs)}

    def state(self) -> dict[str, Tensor]:
        """Return the running averages by name."""
        return {
            f"{slot}.{name}": value
            for slot, (part, weight) in self._slots().items()
            for name, value in part.state.get(weight, {}).items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        """Replace the running averages with those that `state` returned."""
        slots = self._slots()
        for part in self.parts:
            part.state.clear()
        for path, value in state.items():
            slot, name = path.split(".")
            part, weight = slots[slot]
            # Fused kernels walk a weight and its averages in memory order, so their layouts must match.
            matched = torch.empty_like(weight).copy_(value) if value.shape == weight.shape else value.to(weight.device)
            part.state[weight][name] = matched.detach()
