"""The viewer's overlay: take the pen and the keys, and draw the strokes and the mattes' edges."""

import math
from dataclasses import replace

import numpy as np

from cleanplate.engine.image.arrays import Points
from cleanplate.engine.segment.prompts import CLOSED_STROKE_KINDS, Point, Stroke, StrokeKind
from cleanplate.engine.storage.solve import MANIFEST_NAME
from cleanplate.errors import CleanplateError
from cleanplate.plugin.ofx import strokes
from cleanplate.plugin.ofx.host import OfxHost
from cleanplate.plugin.ofx.protocol import ValueType
from cleanplate.plugin.session.outlines import (
    EFFECT_COLOURS,
    OBJECT_COLOURS,
    Colour,
    Outline,
    get_colour_name,
)
from cleanplate.plugin.session.packed_strokes import read_display_strokes
from cleanplate.plugin.session.session import Session
from cleanplate.plugin.session.state import NodeState, index_controls

SUBTRACT_COLOUR, BORDER_COLOUR = (1.0, 0.2, 0.2), (0, 0, 0)
LINE_WIDTH_SCREEN_PIXELS, BORDER_WIDTH_SCREEN_PIXELS, EDGE_WIDTH_SCREEN_PIXELS = 2, 4, 1
POINT_RADIUS_SCREEN_PIXELS = 4  # of the circle that marks a stroke of one point
HATCH_PERIOD_SCREEN_PIXELS, MAX_HATCH_LINE_COUNT = 8, 1000
MIN_POINT_SPACING_PIXELS = 1.0
UNIT_CIRCLE = [(math.cos(angle), math.sin(angle)) for angle in np.linspace(0, math.tau, 17)]
# By OpenFX key symbol: left and right Shift, left and right Ctrl, then [ and ].
MODIFIER_TOOLS: dict[int, StrokeKind] = {
    0xFFE1: "add",
    0xFFE2: "add",
    0xFFE3: "subtract",
    0xFFE4: "subtract",
}
BRUSH_KEY_SIGNS = {0x5B: -1, 0x5D: 1}
BRUSH_STEP_FRACTION = 0.2  # of the radius, and at least one pixel


class Overlay:
    def __init__(self) -> None:
        self._active_stroke: Stroke | None = None  # while the pen is down
        self._pen_point: Point | None = None  # while the pen hovers
        self._held_keys: set[int] = set()  # of MODIFIER_TOOLS

    def handle_action(self, host: OfxHost, session: Session) -> bool:
        """Handle an interact action. Return False if the host should handle it too."""
        state, action = NodeState(host), host.call.action.removeprefix("OfxInteractAction")
        if not host.is_connected("Source"):
            return False
        if host.node_name == "remove":
            _draw_outlines(host, session.get_doubtful_regions(state), is_hatched=False)
            return True
        if action == "Draw":
            strokes.show_objects(host, state)
        if action == "LoseFocus" or state["tool"] == "off":
            self._active_stroke = self._pen_point = None
            self._held_keys.clear()
            return False
        if action == "Draw":
            outlines = session.outlines.get_outlines(state.frame_key)
            _draw_outlines(host, outlines, is_hatched=state["view"] == "overlay")
            self._draw_strokes(host, state)
            return True
        if action.startswith("Key"):
            return self._handle_key(host, state, is_pressed=action != "KeyUp")
        return self._handle_pen(host, state, action)

    def _handle_key(self, host: OfxHost, state: NodeState, is_pressed: bool) -> bool:
        symbol = int(sum(host.call.get_numbers("action", "kOfxPropKeySym", 1, ValueType.INT)))
        if symbol in MODIFIER_TOOLS:
            (self._held_keys.add if is_pressed else self._held_keys.discard)(symbol)
        if not (is_pressed and symbol in BRUSH_KEY_SIGNS):
            return False
        step = max(1, round(BRUSH_STEP_FRACTION * state["radius"]))
        radius = max(0, state["radius"] + BRUSH_KEY_SIGNS[symbol] * step)
        host.call.set_parameter("radius", min(radius, index_controls("segment")["radius"].max))
        return True

    def _handle_pen(self, host: OfxHost, state: NodeState, action: str) -> bool:
        position = host.call.get_numbers("action", "OfxInteractPropPenPosition", 2)
        point, stroke = _convert_from_canonical(host, *position), self._active_stroke
        self._pen_point = None
        if action == "PenDown":
            state.check_plate_frame()
            if (directory := state.get_path("solve")) and (directory / MANIFEST_NAME).exists():
                raise CleanplateError("the node is locked: press Unlock to draw")
            stroke = self._begin_stroke(state, point)
        elif stroke is None:
            self._pen_point = point
            return action == "PenMotion" and self._begin_stroke(state, point).radius > 0
        elif math.dist(point, stroke.points[-1]) >= MIN_POINT_SPACING_PIXELS:
            stroke = replace(stroke, points=(*stroke.points, point))
        self._active_stroke = None if action == "PenUp" else stroke
        is_accidental_click = stroke.kind in CLOSED_STROKE_KINDS and len(stroke.points) < 3
        if action == "PenUp" and not is_accidental_click:
            strokes.append_stroke(host, stroke)
        return True

    def _begin_stroke(self, state: NodeState, point: Point) -> Stroke:
        kind = MODIFIER_TOOLS[max(self._held_keys)] if self._held_keys else state["tool"]
        radius = 0 if kind in CLOSED_STROKE_KINDS else state["radius"]
        name, effect = state["object"].strip(), state["effect"].removeprefix("object")
        return Stroke(name, state.host.frame, kind, (point,), radius, effect)

    def _draw_strokes(self, host: OfxHost, state: NodeState) -> None:
        """Draw this frame's strokes, the one under the pen, and the brush."""
        brush = self._pen_point and self._begin_stroke(state, self._pen_point)
        unsaved = [self._active_stroke, brush if brush and brush.radius else None]
        object_names = list(strokes.list_objects(state))
        for stroke in *read_display_strokes(state)[0], *filter(None, unsaved):
            if stroke.frame != host.frame:
                continue
            colour = OBJECT_COLOURS[get_colour_name(stroke.object, object_names)]
            colour = EFFECT_COLOURS.get(stroke.effect, colour)
            colour = SUBTRACT_COLOUR if stroke.kind == "subtract" else colour
            for polyline in _build_polylines(host, stroke):
                host.call.draw_lines(polyline, BORDER_COLOUR, BORDER_WIDTH_SCREEN_PIXELS)
                host.call.draw_lines(polyline, colour, LINE_WIDTH_SCREEN_PIXELS)


def _convert_from_canonical(host: OfxHost, x: float, y: float) -> Point:
    """Return canonical coordinates as full-size pixels in the display window."""
    window, pixel_aspect = host.input_format.display_window, host.input_format.pixel_aspect
    return round(x / pixel_aspect - window.x - 0.5, 2), round(-y - window.y - 0.5, 2)


def _convert_to_canonical(host: OfxHost, x: float, y: float) -> Point:
    window, pixel_aspect = host.input_format.display_window, host.input_format.pixel_aspect
    return (x + window.x + 0.5) * pixel_aspect, -(y + window.y + 0.5)


def _get_screen_pixel_size(host: OfxHost) -> float:
    """Return the height of a pixel of the screen, in canonical units."""
    return (host.call.get_numbers("action", "OfxInteractPropPixelScale", 2) or (1, 1))[1] or 1


def _build_polylines(host: OfxHost, stroke: Stroke) -> list[list[Point]]:
    """Return a stroke's path and a circle of its radius at each end, in canonical coordinates."""
    points = [_convert_to_canonical(host, *point) for point in stroke.points]
    is_closed = stroke.kind in CLOSED_STROKE_KINDS
    polylines = [points + points[:1] * is_closed] if len(points) > 1 else []
    if stroke.radius or not polylines:
        radius = stroke.radius or POINT_RADIUS_SCREEN_PIXELS * _get_screen_pixel_size(host)
        for x, y in {points[0], points[-1]}:
            polylines.append([(x + radius * dx, y + radius * dy) for dx, dy in UNIT_CIRCLE])
    return polylines


def _draw_outlines(host: OfxHost, outlines: list[Outline], is_hatched: bool) -> None:
    def draw_segments(segments: Points, colour: Colour, width: float) -> None:
        host.call.draw_lines(segments, colour, width, is_pairs=True)

    for colour, polygons in outlines:
        if not polygons:
            continue
        edges = np.concatenate([np.stack([p, np.roll(p, -1, axis=0)], axis=1) for p in polygons])
        edges *= host.input_format.pixel_aspect, -1
        if is_hatched:
            period = HATCH_PERIOD_SCREEN_PIXELS * _get_screen_pixel_size(host)
            draw_segments(_build_hatch(edges, period), colour, EDGE_WIDTH_SCREEN_PIXELS)
        draw_segments(edges, BORDER_COLOUR, EDGE_WIDTH_SCREEN_PIXELS + 2)
        draw_segments(edges, colour, EDGE_WIDTH_SCREEN_PIXELS)


def _build_hatch(edges: Points, period: float) -> Points:
    """Return the ends of the diagonal lines inside closed `edges` (count, 2 ends, x and y)."""
    diagonals = edges.sum(axis=2)
    period = max(period, float(np.ptp(diagonals)) / MAX_HATCH_LINE_COUNT)
    levels = period * np.arange(diagonals.min() // period, diagonals.max() // period + 1)
    start, end = diagonals.T
    rows, columns = np.nonzero((start <= levels[:, None]) != (end <= levels[:, None]))
    first, second = edges[columns].transpose(1, 0, 2)
    fractions = (levels.take(rows) - start.take(columns)) / (end - start).take(columns)
    crossings = first + fractions[:, None] * (second - first)
    order = np.lexsort((crossings[:, 0], rows))
    return np.asarray(crossings.take(order, axis=0))
