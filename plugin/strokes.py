"""The strokes format: JSON that means the same on a proxy, or in a host that counts from 0."""

import json
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from cleanplate.engine.image.shot import Shot
from cleanplate.engine.segment.prompts import (
    CLOSED_STROKE_KINDS,
    DEFAULT_OBJECT,
    Stroke,
    StrokeKind,
)
from cleanplate.errors import CleanplateError, explain_os_error
from cleanplate.plugin import schema

FORMAT_VERSION = 1
MAX_COORDINATE_PIXELS = 1e6
ASPECT_TOLERANCE = 0.02  # relative; proxies round their sizes
USUAL_FIRST_FRAMES = {0, 1, 1001}  # where hosts, movies and pipelines start counting

_Coordinate = Annotated[float, Meta(ge=-MAX_COORDINATE_PIXELS, le=MAX_COORDINATE_PIXELS)]
_Frame = Annotated[int, Meta(ge=-(2**31), le=2**31)]
_Side = Annotated[int, Meta(gt=0, le=2**31)]
_Ratio = Annotated[float, Meta(gt=0, le=2**31)]
_WHOLE_NUMBER = Meta(description="use a whole number")


class StoredStroke(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """The schema of one stroke. Its field names are stored keys."""

    object: Annotated[str, Meta(description="give a name in quotes")] = DEFAULT_OBJECT
    frame: Annotated[_Frame, _WHOLE_NUMBER]
    kind: Annotated[
        StrokeKind, Meta(description="use outline, add, subtract, follow, pin or plane")
    ]
    points: Annotated[
        tuple[tuple[_Coordinate, _Coordinate], ...],
        Meta(description="give pairs of pixel coordinates, such as [[10, 20], [90, 25]]"),
    ]
    radius: Annotated[float, Meta(ge=0, le=2**31, description="use 0 or more pixels")] = 0.0
    effect: Annotated[
        Literal["", "shadow", "reflection"], Meta(description="use shadow or reflection")
    ] = ""


class StoredDrawing(msgspec.Struct, forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    """The schema of a strokes file. Each of `strokes` is a StoredStroke."""

    version: int | None = None
    strokes: Annotated[list[Any], Meta(description="give a list of strokes")]
    size: Annotated[
        tuple[_Side, _Side] | None, Meta(description="give whole pixels, such as [1920, 1080]")
    ] = None
    pixel_aspect: Annotated[_Ratio | None, Meta(description="use a number above 0")] = None
    first_frame: Annotated[_Frame | None, _WHOLE_NUMBER] = None
    last_frame: Annotated[_Frame | None, _WHOLE_NUMBER] = None


@dataclass(frozen=True)
class Drawing:
    """Strokes, in pixels from the top left of the display window of the plate that was drawn on.

    The other fields describe that plate, where it is known.
    """

    strokes: tuple[Stroke, ...] = ()
    size: tuple[int, int] | None = None
    pixel_aspect: float | None = None
    first_frame: int | None = None
    last_frame: int | None = None

    @staticmethod
    def from_canvas(strokes: Iterable[Stroke], shot: Shot) -> "Drawing":
        """Return the drawing of `strokes`, which are in the canvas pixels of `shot`."""
        left, top, width, height = shot.display
        moved = tuple(
            replace(stroke, points=tuple((x - left, y - top) for x, y in stroke.points))
            for stroke in strokes
        )
        return Drawing(moved, (width, height), shot.pixel_aspect, shot.frames[0], shot.frames[-1])

    def map_to_canvas(
        self, shot: Shot, report_warning: Callable[[str], object] = lambda message: None
    ) -> tuple[Stroke, ...]:
        """Return the strokes in the canvas pixels and frame numbers of `shot`.

        `shot.frames` must be the plate's whole range. `report_warning` is called if the stored
        range leaves it open whether the plate was renumbered.
        """
        scale_x, scale_y = self._compute_scale(shot)
        left, top = shot.display.x + (scale_x - 1) / 2, shot.display.y + (scale_y - 1) / 2
        frame_offset = self._compute_frame_offset(shot.frames, report_warning)
        return tuple(
            replace(
                stroke,
                frame=stroke.frame + frame_offset,
                points=tuple((left + x * scale_x, top + y * scale_y) for x, y in stroke.points),
                radius=stroke.radius * scale_y,
            )
            for stroke in self.strokes
        )

    def to_document(self) -> dict[str, Any]:
        """Return the JSON object of a strokes file."""
        stored = StoredDrawing(
            version=FORMAT_VERSION,
            strokes=[encode_stroke(stroke) for stroke in self.strokes],
            size=self.size,
            pixel_aspect=self.pixel_aspect,
            first_frame=self.first_frame,
            last_frame=self.last_frame,
        )
        return dict(msgspec.to_builtins(stored))

    def to_json(self) -> str:
        """Return the text of a strokes file."""
        return json.dumps(self.to_document())

    def _compute_scale(self, shot: Shot) -> tuple[float, float]:
        if self.size is None:
            return 1, 1
        scale_x, scale_y = shot.display.width / self.size[0], shot.display.height / self.size[1]
        # Many formats drop the pixel aspect, so a proxy may match with it or without it.
        aspect_ratios = 1, shot.pixel_aspect / (self.pixel_aspect or 1)
        if all(abs(scale_x / scale_y * ratio - 1) > ASPECT_TOLERANCE for ratio in aspect_ratios):
            raise CleanplateError(
                f"the strokes were drawn on a {self.size[0]}x{self.size[1]} plate, and this "
                f"{shot.display.width}x{shot.display.height} one has another shape: "
                "use an uncropped copy of that plate, or draw them again"
            )
        return scale_x, scale_y

    def _compute_frame_offset(self, frames: range, report_warning: Callable[[str], object]) -> int:
        """Return 0 for a plate that was trimmed or given handles, else its renumbering."""
        first, last = self.first_frame, self.last_frame
        if first is None or first == frames[0] or not self.strokes:
            return 0
        offset, stroke_frames = frames[0] - first, [stroke.frame for stroke in self.strokes]
        if last is not None and last - first + 1 == len(frames):
            return offset
        if last is not None and all(frame in frames for frame in stroke_frames):
            return 0
        overlaps = first <= frames[-1] and frames[0] <= max(first, *stroke_frames, last or first)
        if last is None and not overlaps and frames[0] in USUAL_FIRST_FRAMES:
            return offset
        if overlaps and not {first, frames[0]} <= USUAL_FIRST_FRAMES:
            offset = 0
        outcome = f"move by {offset} frames" if offset else "keep their frame numbers"
        report_warning(
            f"The strokes have first_frame {first} and the plate starts at {frames[0]}, so they "
            f"{outcome}: if that is wrong, correct their frames and delete first_frame"
        )
        return offset


def encode_stroke(stroke: Stroke) -> dict[str, Any]:
    """Return a stroke's JSON object. Saved solves hold a hash of it, so it must not change."""
    stored = StoredStroke(
        object=stroke.object,
        frame=stroke.frame,
        kind=stroke.kind,
        points=stroke.points,
        radius=stroke.radius,
    )
    document = msgspec.structs.asdict(stored) | {"effect": stroke.effect}
    return {key: value for key, value in document.items() if value != ""}


def read_strokes_file(path: Path) -> Drawing:
    """Return the drawing in the strokes file at `path`."""
    try:
        return parse_strokes(path.read_bytes(), str(path))
    except OSError as error:
        reason = explain_os_error(error)
        raise CleanplateError(f"cannot read the strokes in {path}: {reason}") from None


def read_strokes_files(paths: Sequence[Path]) -> Drawing:
    """Return the strokes of several files, which must describe the same plate, as one drawing."""
    drawings = [read_strokes_file(path) for path in dict.fromkeys(paths)]
    if len({replace(drawing, strokes=()) for drawing in drawings}) > 1:
        raise CleanplateError(
            f"{' and '.join(map(str, paths))} differ in size, pixel_aspect, first_frame or "
            "last_frame: give them the same values"
        )
    return replace(drawings[0], strokes=tuple(s for drawing in drawings for s in drawing.strokes))


def parse_strokes(source: object, source_name: str = "the strokes") -> Drawing:
    """Return the drawing in JSON text or bytes, in its decoded form, or in a list of strokes."""
    try:
        document = schema.decode_json(source) if isinstance(source, str | bytes) else source
        document = _convert_to_builtins(document)
        document = {"strokes": document} if isinstance(document, list) else document
        schema.check_version(document, FORMAT_VERSION)
        stored = schema.convert_object(document, StoredDrawing)
        strokes = tuple(_parse_stroke(*entry) for entry in enumerate(stored.strokes, 1))
    except (CleanplateError, RecursionError) as error:
        raise CleanplateError(f"{source_name}: {error}") from None
    return Drawing(strokes, stored.size, stored.pixel_aspect, stored.first_frame, stored.last_frame)


def parse_object_name(text: str) -> str:
    """Return an object's name without surrounding spaces, in Unicode normal form C."""
    if not text.strip() or "," in text or not text.isprintable():
        raise CleanplateError(
            f"object cannot be {text!r:.60}: give a name with no comma or control character"
        )
    return unicodedata.normalize("NFC", text.strip())


def _parse_stroke(stroke_number: int, entry: object) -> Stroke:
    try:
        stored = schema.convert_object(entry, StoredStroke)
        if len(stored.points) < (3 if stored.kind in CLOSED_STROKE_KINDS else 1):
            raise CleanplateError(
                "too few points: an outline needs three, as a shape does, and a stroke one"
            )
        name = parse_object_name(stored.object)
    except CleanplateError as error:
        raise CleanplateError(f"stroke {stroke_number}: {error}") from None
    return Stroke(name, stored.frame, stored.kind, stored.points, stored.radius, stored.effect)


def _convert_to_builtins(value: Any, field_name: str = "") -> Any:
    """Return `value` with arrays and tuples as lists, and numbers in any spelling as numbers."""
    if type(value) in (float, int, bool):
        return value
    if isinstance(value, Mapping):
        return {name: _convert_to_builtins(item, name) for name, item in value.items()}
    if isinstance(value, str) and field_name in ("object", "kind", "effect"):
        return str(value)
    is_scalar = isinstance(value, str) or getattr(value, "ndim", None) == 0
    if isinstance(value, Iterable) and not is_scalar:
        return [_convert_to_builtins(item, field_name) for item in value]
    with suppress(TypeError, ValueError):
        return None if value == "" else float(value)
    return value
