"""Muon (Jordan et al., 2024): momentum whose update is made orthogonal.

torch's own takes only two-dimensional weights, and always works in bfloat16, which most CPUs emulate slowly.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
ADAM_RMS = 0.2
"""Updates are scaled to the size of AdamW's, so that one learning rate serves both."""


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], bfloat16: bool) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": 0.9, "weight_decay": 0.0})
        self._dtype = torch.bfloat16 if bfloat16 else torch.float32

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            pairs_by_shape: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                velocity = state["velocity"].lerp_(weight.grad, 1 - group["momentum"])
                pairs_by_shape[weight.shape].append(
                    (weight, weight.grad.lerp(velocity, group["momentum"]).flatten(1))
                )
            decay_factor = 1 - group["lr"] * group["weight_decay"]
            for pairs in pairs_by_shape.values():
                updates = torch.stack([update for _, update in pairs]).to(self._dtype)
                step_size = group["lr"] * (ADAM_RMS * math.sqrt(max(updates.shape[1:])))
                updates = step_size * orthogonalize_matrices(updates).float()
                for (weight, _), update in zip(pairs, updates, strict=True):
                    weight.mul_(decay_factor).sub_(update.view(weight.shape))


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in a (count, rows, columns) stack near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = torch.baddbmm(matrices, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices
