"""Training examples that worker processes generate while a network trains on the latest ones."""

import threading
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any, Self

import cv2
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

SampleGenerator = Callable[[int], Iterator[Sequence[NDArray[Any]]]]  # from a seed
TRANSFER_SAMPLE_COUNT = 16


class _GeneratedDataset(IterableDataset[Sequence[NDArray[Any]]]):
    def __init__(self, generate_samples: SampleGenerator) -> None:
        self._generate_samples = generate_samples

    def __iter__(self) -> Iterator[Sequence[NDArray[Any]]]:
        cv2.setNumThreads(0)
        return self._generate_samples(torch.initial_seed())  # which differs between workers


class SamplePool:
    """A ring buffer of at most `byte_limit` bytes on `device`, refilled until the context exits."""

    def __init__(
        self, generate_samples: SampleGenerator, worker_count: int, device: str, byte_limit: int
    ) -> None:
        dataset = _GeneratedDataset(generate_samples)
        self._batches = iter(DataLoader(dataset, TRANSFER_SAMPLE_COUNT, num_workers=worker_count))
        first = next(self._batches)
        capacity = TRANSFER_SAMPLE_COUNT * max(byte_limit // sum(part.nbytes for part in first), 1)
        self._parts = [part.new_empty((capacity, *part.shape[1:]), device=device) for part in first]
        self.sample_count = 0  # generated so far
        self._store_batch(first)
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._receive_batches)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._is_closed.set()
        self._thread.join()

    def draw_batch(self, batch_size: int) -> list[Tensor]:
        """Return each array of `batch_size` random examples, stacked."""
        if not self._thread.is_alive():
            raise RuntimeError("the sample generator has stopped")
        count, device = min(self.sample_count, len(self._parts[0])), self._parts[0].device
        indices = torch.randint(count, (batch_size,), device=device)
        return [part[indices] for part in self._parts]

    def _receive_batches(self) -> None:
        while not self._is_closed.is_set():
            self._store_batch(next(self._batches))

    def _store_batch(self, batch: Sequence[Tensor]) -> None:
        start = self.sample_count % len(self._parts[0])
        for part, values in zip(self._parts, batch, strict=True):
            part[start : start + len(values)] = values
        self.sample_count += TRANSFER_SAMPLE_COUNT
