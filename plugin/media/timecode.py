"""SMPTE timecode arithmetic."""

import re
from fractions import Fraction


def advance_timecode(timecode: str, frame_count: int, frame_rate: Fraction) -> str:
    """Return `timecode` (HH:MM:SS:FF, or HH:MM:SS;FF for drop-frame) plus `frame_count` frames."""
    match = re.fullmatch(r"(\d+):(\d+):(\d+)([:;.])(\d+)", timecode)
    if not (frame_count and match):
        return timecode
    hours, minutes, seconds, frame = (int(match[group]) for group in (1, 2, 3, 5))
    base, minutes = round(frame_rate), hours * 60 + minutes
    dropped = base // 15 if match[4] != ":" else 0  # frame numbers a minute, except every tenth
    frame += (minutes * 60 + seconds) * base - dropped * (minutes - minutes // 10) + frame_count
    ten_minutes, remainder = divmod(frame, 600 * base - 9 * dropped)
    frame += dropped * (9 * ten_minutes + max(remainder - dropped, 0) // (60 * base - dropped))
    seconds, frame = divmod(frame, base)
    clock = f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{clock}{match[4]}{frame:02}"
