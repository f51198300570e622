"""The artist's prompts. Positions are canvas pixels; frames are the shot's frame numbers."""

from dataclasses import dataclass, replace
from typing import Literal

from cleanplate.engine.image.shot import Clip

StrokeKind = Literal["outline", "add", "subtract", "follow", "pin", "plane"]
Point = tuple[float, float]  # x, y; integers are pixel centres

DEFAULT_OBJECT = "object"
CARRIED_STROKE_KINDS = "follow", "pin"  # shapes that move with their object, or the background
CLOSED_STROKE_KINDS = "outline", "plane", *CARRIED_STROKE_KINDS  # those that are polygons
EFFECT_NAMES = "shadow", "reflection"


@dataclass(frozen=True)
class Stroke:
    """A loose outline round an object, or a polyline or point on it (add) or off it (subtract).

    It may also be a shape of CARRIED_STROKE_KINDS, or a plane: a flat surface for Remove, which
    marks no object.
    """

    object: str
    frame: int
    kind: StrokeKind
    points: tuple[Point, ...]
    radius: float = 0  # of the brush, in rows; a correction always applies to the brushed pixels
    effect: str = ""  # one of EFFECT_NAMES if it marks that effect of the object


@dataclass(frozen=True)
class Box:
    """An object's bounding box, with its top left corner at (`x`, `y`)."""

    object: str
    frame: int
    x: float
    y: float
    width: float
    height: float


@dataclass(frozen=True)
class KeyMask:
    """A mask of an object, exact or rough. An empty mask means that the object is absent."""

    object: str
    frame: int
    matte: Clip  # read only at `frame`, as a 2-D array


@dataclass(frozen=True)
class Prompts:
    """Prompts for any number of objects and frames, each kind in drawing order."""

    strokes: tuple[Stroke, ...] = ()
    boxes: tuple[Box, ...] = ()
    keys: tuple[KeyMask, ...] = ()

    @property
    def items(self) -> tuple[Stroke | Box | KeyMask, ...]:
        """Every prompt that marks an object: key masks, then boxes, then strokes."""
        return *self.keys, *self.boxes, *self.drop_planes().strokes

    @property
    def names(self) -> list[str]:
        """The object names, in order of first occurrence in `items`."""
        return list(dict.fromkeys(prompt.object for prompt in self.items))

    @property
    def defines_object(self) -> bool:
        """Whether there is a key mask, box or outline. Other strokes correct a tracked mask."""
        return bool(self.keys or self.boxes or self.select_strokes("outline"))

    def drop_effect_strokes(self) -> "Prompts":
        """Return the prompts that are tracked: not effects, and not carried shapes."""
        strokes = (s for s in self.strokes if not s.effect and s.kind not in CARRIED_STROKE_KINDS)
        return replace(self, strokes=tuple(strokes))

    @property
    def pinned_names(self) -> list[str]:
        """The names of the objects that have a `pin` shape, which needs no track."""
        return list(dict.fromkeys(stroke.object for stroke in self.select_strokes("pin")))

    def drop_planes(self) -> "Prompts":
        """Return the prompts that Segment uses."""
        return replace(self, strokes=tuple(item for item in self.strokes if item.kind != "plane"))

    def select_strokes(self, kind: StrokeKind) -> list[Stroke]:
        """Return the strokes of `kind`, in drawing order."""
        return [stroke for stroke in self.strokes if stroke.kind == kind]

    def select_prompts(self, name: str, frame: int) -> "Prompts":
        """Return the prompts for the object `name` on `frame`."""
        return Prompts(
            tuple(item for item in self.strokes if (item.object, item.frame) == (name, frame)),
            tuple(item for item in self.boxes if (item.object, item.frame) == (name, frame)),
            tuple(item for item in self.keys if (item.object, item.frame) == (name, frame)),
        )
