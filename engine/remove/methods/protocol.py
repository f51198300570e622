"""The interface of the fill stage."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.motion.flow import FlowEstimator
from cleanplate.engine.remove.frame_cache import FrameCache
from cleanplate.engine.remove.grain import Grain
from cleanplate.engine.remove.grey import GreyFrames
from cleanplate.engine.remove.results import Fill, MotionLayer


@dataclass(frozen=True)
class FillInputs:
    """The outputs of the earlier stages for one subshot, and the fill stage's controls."""

    images: FrameCache
    grey: GreyFrames
    layers: Sequence[MotionLayer]
    grain: Grain
    propagate_fill: Callable[[int], Fill]  # returns a hole frame's propagated fill; thread-safe
    allowed_frames: Collection[int]  # from which other frames may copy
    flow: FlowEstimator
    patch_iterations: int
    neighbour_count: int


class FillMethod(Protocol):
    """Computes the fill of every hole frame, independently of the order of the calls."""

    def plan_chunks(self) -> list[list[int]]:
        """Return the hole frames in order, partitioned into lists that share their preparation."""

    def prepare_chunk(self, frames: list[int]) -> None:
        """Do the shared work of one chunk. Called on the thread that may report progress."""

    def compute_fill(self, frame: int) -> Fill:
        """Return the fill of a hole frame. Thread-safe for the frames of one chunk."""


FillMethodFactory = Callable[[FillInputs, ExecutionContext], FillMethod]
