"""Recognise a solve that release 0.1.0 saved, whose inputs are read as that release read them."""

from dataclasses import replace

from cleanplate.engine.storage.solve import Solve
from cleanplate.plugin.strokes import Drawing

PROVENANCE_KEY = "recipe"  # in a solve's metadata
DECODING_KEY = "decoding"  # in the provenance; release 0.1.0 did not write it


def is_legacy_solve(solve: Solve | None) -> bool:
    """Return whether the command line or the Python API of release 0.1.0 saved `solve`."""
    provenance = solve.metadata.get(PROVENANCE_KEY) if solve else None
    return isinstance(provenance, dict) and DECODING_KEY not in provenance


def adapt_drawing(drawing: Drawing, plate_frames: range, saved_solve: Solve | None) -> Drawing:
    """Return `drawing`, changed to map to `plate_frames` as it did when `saved_solve` was made.

    Release 0.1.0 moved strokes with the plate's first frame, unless the drawing had `last_frame`
    and the plate had every stroke's frame.
    """
    fits_plate = all(stroke.frame in plate_frames for stroke in drawing.strokes)
    is_unambiguous = drawing.last_frame is not None and fits_plate
    if drawing.first_frame is None or is_unambiguous or not is_legacy_solve(saved_solve):
        return drawing
    return replace(drawing, last_frame=drawing.first_frame + len(plate_frames) - 1)
