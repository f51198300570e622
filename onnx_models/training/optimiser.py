"""The optimiser and the learning-rate schedule for training within a time limit."""

from collections.abc import Iterator
from time import monotonic

import torch
from tqdm import tqdm

WARMUP_STEPS = 100
DECAY_FRACTION = 0.6  # of the time, over which the learning rate falls to 0


class MatrixOptimiser:
    """Muon for convolutions and linear layers, as flattened matrices, and AdamW for the rest."""

    def __init__(self, network: torch.nn.Module, weight_decay: float) -> None:
        self._weights = list(network.parameters())
        self._matrices = [each for each in self._weights if each.ndim > 1 and each[0].numel() > 32]
        self._momenta = [torch.zeros_like(each) for each in self._matrices]
        others = [w for w in self._weights if not any(w is other for other in self._matrices)]
        self._adam, self._weight_decay = torch.optim.AdamW(others, weight_decay=0), weight_decay

    def minimise_loss(self, loss: torch.Tensor, rate: float) -> None:
        """Take one step down the gradient of `loss`, with the learning rate `rate`."""
        for weight in self._weights:
            weight.grad = None
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(self._weights, 1)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        with torch.no_grad():
            for weight, momentum in zip(self._matrices, self._momenta, strict=True):
                assert weight.grad is not None
                momentum.lerp_(weight.grad, 0.08)
                update = _orthogonalise_matrix(weight.grad.lerp(momentum, 0.92).flatten(1))
                weight.mul_(1 - rate * self._weight_decay)
                weight.sub_(update.view(weight.shape), alpha=0.2 * rate * max(update.shape) ** 0.5)


def _orthogonalise_matrix(matrix: torch.Tensor) -> torch.Tensor:
    """Newton-Schulz iterations bring the singular values of `matrix` near 1."""
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix


def schedule_rates(peak_rate: float, seconds: float) -> Iterator[float]:
    """Yield one learning rate for each step until `seconds` have passed, and show progress."""
    start, step = monotonic(), 0
    with tqdm(unit="step", mininterval=30) as progress:
        while (remaining := 1 - (monotonic() - start) / seconds) > 0:
            step += 1
            yield peak_rate * min(step / WARMUP_STEPS, remaining / DECAY_FRACTION, 1)
            progress.update()
