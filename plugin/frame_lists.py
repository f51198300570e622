"""Parse a user's list of frames, in time and memory that the frame limit bounds."""

from collections.abc import Sized
from typing import Any

from cleanplate.errors import CleanplateError
from cleanplate.plugin.limits import MAX_FRAME_COUNT


def parse_frame_list(value: Any, name: str) -> tuple[int, ...]:
    """Return the distinct frames in `value`, in order. `name` is the option's, for errors.

    `value` is text in fileseq's syntax, "none", one number, or a collection of numbers.
    """
    try:
        if isinstance(value, str):
            frames = () if value == "none" else _parse_frame_text(value, name)
        else:
            frames = value if isinstance(value, Sized) else [value]
        _check_frame_count(len(frames), value, name)
        numbers = {float(frame) for frame in frames}  # type: ignore[attr-defined]
        if isinstance(value, bool) or not all(number.is_integer() for number in numbers):
            raise ValueError
    except (TypeError, ValueError, ArithmeticError):
        message = f"{name} cannot be {value!r:.80}: give whole frames such as 1001-1010,1020"
        raise CleanplateError(message) from None
    return tuple(sorted(map(int, numbers)))


def _parse_frame_text(text: str, name: str) -> Sized:
    import fileseq  # slow to load, and most commands name no frames

    # fileseq expands staggered, filled and overlapping ranges as it parses them.
    for part in "".join(text.translate(str.maketrans("", "", "#@")).split()).split(","):
        if match := fileseq.FrameSet.FRANGE_RE.match(part):
            first, last, _, step = match.groups()
            span = abs(float(last or first) - float(first)) + 1
            step_size = abs(float(step or 1))
            _check_frame_count(max(span / min(step_size, 1), step_size), text, name)
    frames: Sized = fileseq.FrameSet(text)
    return frames


def _check_frame_count(frame_count: float, value: object, name: str) -> None:
    if frame_count > MAX_FRAME_COUNT:
        raise CleanplateError(
            f"{name} cannot be {value!r:.80}, which is over the limit of {MAX_FRAME_COUNT} frames: "
            "give frames within the shot"
        )
