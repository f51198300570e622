"""The schema of report.json. The stored keys are documented in docs/report.md."""

import json
from pathlib import Path

import msgspec
from msgspec import field

FORMAT_VERSION = 1
SUMMARY_FILE_NAME = "report.json"

Box = tuple[int, int, int, int]  # x, y, width and height


class PreviewLayout(msgspec.Struct, frozen=True):
    """Where the images of a frame's preview are."""

    detail_window: Box = field(name="window")  # of the display window, which the details show
    tiles: list[Box] = field(name="tiles")  # in the file: the plate, then any details


class FrameSummary(msgspec.Struct, frozen=True, omit_defaults=True):
    """The measures of one frame. A ratio is None where the hole is too small to measure."""

    frame: int = field(name="frame")
    inpainted_percent: float = field(name="invented")  # of the display window
    seam_ratio: float | None = field(name="seam")
    grain_ratio: float | None = field(name="grain")
    changed_outside_count: int = field(name="outside")  # pixels where the effective matte is 0
    review_reasons: list[str] = field(name="look")
    check_values: dict[str, float] = field(name="checks", default_factory=dict)  # by Check
    regions: dict[str, Box] = field(name="regions", default_factory=dict)  # by review reason
    preview: PreviewLayout | None = field(name="preview", default=None)


class _Header(msgspec.Struct, frozen=True):
    format_version: int = field(name="version")


class ShotSummary(_Header, frozen=True, omit_defaults=True):
    """The content of report.json."""

    input_hash: str = field(name="basis")  # of the job, its inputs and the written files
    output_name: str = field(name="name")
    plate_path: str = field(name="plate")
    output_path: str = field(name="output")
    uncertainty: float = field(name="doubt")  # 1 or more needs review
    changed_outside_count: int = field(name="outside")
    frame_to_paint: int | None = field(name="paint")
    review_limits: tuple[float, float, float] = field(name="limits")  # inpainted, seam, grain
    frames: list[FrameSummary] = field(name="frames")
    check_limits: dict[str, float] = field(name="check_limits", default_factory=dict)
    display_size: tuple[int, int] | None = field(name="size", default=None)
    pixel_aspect: float = field(name="pixel_aspect", default=1)


class NewerReportError(ValueError):
    """The file's version is above FORMAT_VERSION."""


def read_summary(report_directory: Path) -> ShotSummary:
    """Read a report's summary. Raise OSError if it is unreadable, ValueError if it is invalid."""
    # Unlike msgspec's parser, json accepts the lone surrogates of undecodable file names.
    document = json.loads((report_directory / SUMMARY_FILE_NAME).read_bytes())
    if msgspec.convert(document, _Header).format_version > FORMAT_VERSION:
        raise NewerReportError("its report is from a newer Cleanplate: upgrade")
    return msgspec.convert(document, ShotSummary)


def encode_json(value: object) -> str:
    """Return `value`, which may hold structs, as ASCII JSON with the stored keys."""
    return json.dumps(msgspec.to_builtins(value))
