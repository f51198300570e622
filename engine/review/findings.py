"""What the checks measure on one frame, and the limit at which each makes the frame doubtful."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from cleanplate.engine.image.window import Window


class Check(StrEnum):
    """The values are the reasons that report.json stores."""

    LEFTOVER = "leftover"  # shadow and reflection outside the matte, over the matte's area
    FLICKER = "flicker"  # change since the last frame, over that around the hole
    DISAGREEMENT = "sources disagree"  # the same, against a frame several frames away
    BROKEN_LINE = "broken line"  # the length of a straight edge that the fill interrupts
    MATTE = "matte jumps"  # the factor between the matte's area and its neighbours'
    UNCERTAIN = "uncertain matte"  # 1 where the tracker or the solve doubts the matte
    INPAINTED = "invented area"  # the percentage of the frame that no other frame showed


# The value of a faultless frame, and the value at which a frame is doubtful.
CHECK_RANGES = {
    Check.LEFTOVER: (0.0, 0.1),
    Check.FLICKER: (1.0, 2.0),
    Check.DISAGREEMENT: (1.0, 2.5),
    Check.BROKEN_LINE: (0.0, 0.25),
    Check.MATTE: (1.0, 2.0),
    Check.UNCERTAIN: (0.0, 1.0),
    Check.INPAINTED: (0.0, 0.5),
}


class Finding(NamedTuple):
    """One check's result on one frame."""

    value: float
    region: Window  # of the canvas, where the value is worst


Findings = dict[Check, Finding]  # a check that could not be made is absent


def scale_region(region: Window, window: Window, shape: Sequence[int]) -> Window:
    """Return on the canvas a `region` of an image of `shape` that spans `window`."""
    scales = (window.width / shape[1], window.height / shape[0]) * 2
    scaled = Window(*(round(value * scale) for value, scale in zip(region, scales, strict=True)))
    return scaled.translate_window(window.x, window.y) & window


def compute_severity(check: Check, value: float) -> float:
    """Return `value` scaled so that 1 is the limit. A size counts by its square root."""
    faultless, limit = CHECK_RANGES[check]
    severity = max(value - faultless, 0) / (limit - faultless)
    return float(severity**0.5) if faultless == 0 else severity


def select_doubts(findings: Findings) -> Findings:
    """Return the findings that reach their limits."""
    return {c: each for c, each in findings.items() if compute_severity(c, each.value) >= 1}
