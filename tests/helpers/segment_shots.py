"""Small synthetic shots with known mattes, and a Segment node for them."""

import cv2
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.prompts import Box, KeyMask, Prompts, Stroke
from cleanplate.engine.storage.cache import Cache
from cleanplate.plugin.controls import resolve_controls
from cleanplate.plugin.nodes.builder import build_node
from cleanplate.plugin.nodes.inputs import NodeInputs

RED, BLUE, YELLOW = (210, 50, 40), (40, 70, 210), (235, 205, 60)


class ArrayClip:
    """A clip of `images` in memory, numbered from `first_frame`."""

    def __init__(self, images, first_frame=0):
        self.images, self.first_frame = images, first_frame

    def read_window(self, frame, window):
        return self.images[frame - self.first_frame][window.slices]


def create_background(shape=(144, 256), seed=0, colour=(95, 125, 100)):
    """Return a uint8 RGB image of multi-scale noise round `colour`."""
    rng = np.random.default_rng(seed)
    layers = (
        cv2.resize(rng.normal(0, sigma, (rows, rows * 2, 3)), shape[::-1])
        for rows, sigma in ((5, 9), (20, 7), (60, 4))
    )
    return (sum(layers) + colour).clip(0, 255).astype(np.uint8)


def draw_disc(x, y=72, radius=20, shape=(144, 256)):
    """Return the boolean mask of a disc centred on (`x`, `y`)."""
    rows, columns = np.indices(shape)
    return np.hypot(columns - x, rows - y) <= radius


def composite_layers(image, *layers):
    """Return `image` with each (alpha, colour) of `layers` composited over it in order."""
    result = image.astype(float)
    for alpha, colour in layers:
        result += np.asarray(alpha, float)[..., None] * (np.asarray(colour) - result)
    return result.round().astype(np.uint8)


def create_outline(name, frame, x, y=72, radius=28):
    """Return a circular outline stroke centred on (`x`, `y`)."""
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    points = np.column_stack([x + radius * np.cos(angles), y + radius * np.sin(angles)])
    return Stroke(name, frame, "outline", tuple(map(tuple, points.tolist())))


def create_key_mask(name, frame, mask):
    """Return a key mask prompt of the boolean `mask`."""
    return KeyMask(name, frame, ArrayClip([mask.astype(np.float32)], frame))


def create_node(
    images,
    prompts,
    cache_directory,
    *,
    first_frame=0,
    threads=1,
    colorspace="",
    pixel_aspect=1.0,
    report_message=lambda text: None,
    **controls,
):
    """Return a Segment node for `images`, at draft quality with tight edges by default."""
    canvas = Window(0, 0, *images[0].shape[1::-1])
    frames = range(first_frame, first_frame + len(images))
    shot = Shot(ArrayClip(images, first_frame), frames, canvas, canvas, pixel_aspect, colorspace)
    kinds = (tuple(p for p in prompts if isinstance(p, kind)) for kind in (Stroke, Box, KeyMask))
    values = resolve_controls("segment", {"quality": "draft", "edge": "tight"} | controls)
    context = ExecutionContext(threads, cache=Cache(cache_directory), report_message=report_message)
    return build_node("segment", shot, NodeInputs(prompts=Prompts(*kinds)), values, context)


def render_mattes(node, name):
    """Return the matte of the object `name` on every frame."""
    return [node.render_mattes(frame)[name] for frame in node.shot.frames]


def compute_iou(matte, ground_truth):
    """Return the IoU of `matte` above 0.5 with a boolean mask; 1 if both are empty."""
    mask = matte > 0.5
    union = mask | ground_truth
    return (mask & ground_truth).sum() / union.sum() if union.any() else 1.0
