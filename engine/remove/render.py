"""The render stage: one frame's patch, from its stored fill and synthetic grain."""

import msgspec
import numpy as np

from cleanplate.engine.image.arrays import convert_to_float, gather_pixels, scatter_pixels
from cleanplate.engine.image.window import Window
from cleanplate.engine.opencv_state import isolate_opencv
from cleanplate.engine.remove.metadata import SolveSummary
from cleanplate.engine.remove.patch import Patch
from cleanplate.engine.storage.solve import Solve
from cleanplate.errors import CleanplateError


@isolate_opencv()
def render_patch(solve: Solve, frame: int, grain_amount: float) -> Patch:
    """Return the patch of `frame`. A `grain_amount` of 1 matches the plate; 0 adds no grain."""
    record, index = solve.read_record(frame), solve.frames.index(frame)
    window, covered = Window(*record["window"].tolist()), record["alpha"] > 0
    values = record["colour"]
    if len(values) and grain_amount:
        try:
            subshots = msgspec.convert(solve.metadata, SolveSummary).subshots
        except msgspec.ValidationError as error:
            raise CleanplateError(
                f"the solve in {solve.store.directory} is damaged ({error}): "
                "delete that directory and solve again"
            ) from None
        grain = next(subshot.grain for subshot in subshots[::-1] if subshot.start_index <= index)
        if grain.strength:
            colours = values[:, : len(grain.values)]
            amount = grain_amount * np.sqrt(convert_to_float(record["grainless"]))[:, None]
            seed = int(record.get("seed", index))
            noise = gather_pixels(grain.synthesise_noise(window, seed), covered)
            colours += noise * grain.compute_deviation(colours) * amount
    colour = np.zeros((*window.shape, values.shape[1]), np.float32)
    scatter_pixels(colour, covered, values)
    return Patch(window, colour, record["alpha"] / np.float32(255), record["origin"])
