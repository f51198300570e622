"""The `strokes` parameter: `cleanplate<version>:` and the URL-safe base64 of zlib-compressed JSON.

The JSON is that of a strokes file. It is packed because Nuke's TCL strips `[`, `]` and `$`.
"""

import base64
import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from cleanplate.engine.image.shot import Shot
from cleanplate.engine.segment.prompts import Stroke
from cleanplate.errors import CleanplateError
from cleanplate.plugin.session.host import FULL_SCALE
from cleanplate.plugin.session.inputs import BLACK_CLIP
from cleanplate.plugin.session.state import NodeState
from cleanplate.plugin.strokes import Drawing, parse_strokes

PACKING_VERSION = 1
MAX_JSON_BYTES = 64 << 20
RENUMBERED_FIRST_TIMES = 0, 1  # a host that counts from these renumbers a plate with new handles


def pack_drawing(drawing: Drawing) -> str:
    """Return the parameter's text, which is empty if there are no strokes."""
    if not drawing.strokes:
        return ""
    payload = base64.urlsafe_b64encode(zlib.compress(drawing.to_json().encode()))
    return f"cleanplate{PACKING_VERSION}:{payload.decode()}"


@lru_cache(maxsize=1)  # the overlay is redrawn at every pen event
def unpack_drawing(text: str) -> Drawing:
    """Return the drawing in the parameter's `text`: packed, empty, or plain JSON."""
    if not text.strip():
        return Drawing()
    match = re.fullmatch(r"\s*cleanplate(\d{1,9}):(.*)", text, re.DOTALL)
    if not match:
        return parse_strokes(text.encode(errors="surrogateescape"))
    if int(match[1]) > PACKING_VERSION:
        raise CleanplateError("these strokes are from a newer Cleanplate: upgrade")
    decompressor = zlib.decompressobj()
    try:
        document = decompressor.decompress(base64.urlsafe_b64decode(match[2]), MAX_JSON_BYTES)
        if not decompressor.eof:
            raise ValueError
    except (ValueError, zlib.error):
        raise CleanplateError(
            "the strokes parameter is damaged: undo the edit, or replace the node"
        ) from None
    return parse_strokes(document)


def read_strokes(
    state: NodeState, shot: Shot, report_warning: Callable[[str], object] = lambda message: None
) -> tuple[Stroke, ...]:
    """Return the node's strokes in the canvas pixels and frame numbers of `shot`.

    Strokes that state no size are in full-size pixels.
    """
    drawing, input_format = unpack_drawing(state["strokes"]), state.host.input_format
    if drawing.size is None:
        size = input_format.display_window.width, input_format.display_window.height
        drawing = replace(drawing, size=size, pixel_aspect=input_format.pixel_aspect)
    frames = input_format.frames
    is_resized = drawing.first_frame == frames[0] and drawing.last_frame not in (None, frames[-1])
    if is_resized and frames[0] - state["offset"] in RENUMBERED_FIRST_TIMES:
        report_warning(
            f"The strokes were drawn on frames {frames[0]}-{drawing.last_frame}, and the plate is "
            f"now {frames[0]}-{frames[-1]}: if its head gained or lost frames, correct Frame "
            "offset; otherwise draw or undo any stroke to accept the new range"
        )
    return drawing.map_to_canvas(replace(shot, frames=frames), report_warning)


def read_display_strokes(state: NodeState) -> tuple[tuple[Stroke, ...], Shot]:
    """Return the node's strokes on the full-size display window, and the shot of that window."""
    input_format = state.host.input_format
    if input_format.display_window.is_empty:
        raise CleanplateError("the plate is empty: connect one to Source")
    shot = state.build_shot(
        BLACK_CLIP, input_format.display_window, input_format.frames, FULL_SCALE
    )
    return read_strokes(state, shot), shot
