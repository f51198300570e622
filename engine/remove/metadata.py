"""The schema of Remove's metadata in solve.json. The `name=` strings are the stored keys."""

from msgspec import Struct, field

from cleanplate.engine.remove.grain import Grain
from cleanplate.engine.remove.inputs import RemoveSettings


class SubshotMetadata(Struct, frozen=True):
    """What rendering needs for the frames up to the next entry: a cut, or a change of grain."""

    start_index: int = field(name="start")  # counted from the shot's first frame
    grain: Grain = field(name="grain")


class SolveSummary(Struct, frozen=True):
    """The part of the metadata that the solve computes."""

    subshots: list[SubshotMetadata] = field(name="takes")
    paint_index: int | None = field(name="paint")  # the best frame for a clean plate, if needed


class ChunkSummary(Struct, frozen=True):
    """What the analysis of one chunk found. It is cached with the records, and never saved."""

    grain: Grain
    missing_areas: list[tuple[int, int]]  # a frame's index in the shot, and its inpainted pixels


class SolveWarnings(Struct, frozen=True):
    """Frame indices that a solve reports."""

    blank_indices: list[int]
    suspect_matte_indices: list[int]


class RemoveMetadata(SolveSummary, frozen=True):
    """The summary, and the inputs that per-frame hashes do not cover."""

    settings: RemoveSettings = field(name="settings")
    clean_plate_hashes: dict[str, str] = field(name="clean")  # by frame index, in decimal
