"""Read and set the field order of a video frame, which PyAV exposes only through filters."""

from fractions import Fraction

import av
from av.filter import Graph

# FFmpeg's AVFieldOrder values for each order. It treats TB (4) as top first and BT (5) as bottom.
FIELD_ORDER_CODES = {"tff": (2, 4), "bff": (3, 5)}


def detect_field_order(frame: av.VideoFrame, stream_field_order: int) -> str:
    """Return "tff", "bff" or "" (progressive), from the stream's AVFieldOrder or else `frame`."""
    for field_order, codes in FIELD_ORDER_CODES.items():
        if stream_field_order in codes:
            return field_order
    if not frame.interlaced_frame:
        return ""
    try:
        _apply_filter(frame, "select", "eq(interlace_type,TOPFIRST)")
    except BlockingIOError:  # the filter dropped the frame
        return "bff"
    return "tff"


def set_field_order(frame: av.VideoFrame, field_order: str) -> av.VideoFrame:
    """Return `frame` flagged as "tff" or "bff"; unchanged if `field_order` is empty."""
    return _apply_filter(frame, "setfield", field_order) if field_order else frame


def _apply_filter(frame: av.VideoFrame, filter_name: str, arguments: str) -> av.VideoFrame:
    graph = Graph()
    graph.threads = 1
    source = graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=Fraction(1))
    graph.link_nodes(source, graph.add(filter_name, arguments), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()
