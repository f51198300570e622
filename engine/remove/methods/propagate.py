"""The `propagate` method: copy each pixel from the frames that show it."""

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.remove.methods.protocol import FillInputs
from cleanplate.engine.remove.results import Fill


class PropagateMethod:
    """A FillMethod that returns the propagated fill unchanged."""

    def __init__(self, inputs: FillInputs, context: ExecutionContext) -> None:
        self._inputs = inputs

    def plan_chunks(self) -> list[list[int]]:
        """Return all hole frames as one chunk."""
        return [self._inputs.images.space.hole_frames]

    def prepare_chunk(self, frames: list[int]) -> None:
        """Do nothing: the frames share no work."""

    def compute_fill(self, frame: int) -> Fill:
        """See `FillMethod`."""
        return self._inputs.propagate_fill(frame)
