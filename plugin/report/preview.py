"""Write one frame's preview: a JPEG of the whole plate above four details of the hole.

One file holds them all, so that the page never mixes frames. The details are the plate, the result,
each pixel's origin and the matte. Only they are at full size, which keeps a report quick to write.
"""

from pathlib import Path

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.window import Window
from cleanplate.engine.storage.files import write_atomically
from cleanplate.plugin.nodes.remove import ORIGIN_COLOURS
from cleanplate.plugin.report.summary import PreviewLayout

MAX_OVERVIEW_SIDE_PIXELS, MAX_DETAIL_SIDE_PIXELS = 1024, 1920
BLOCK_PIXELS = 16  # each image starts on a JPEG block, so that none rings into another
BORDER_PIXELS = 8  # repeated round each image, or its edge would darken and look like a seam
JPEG_QUALITY = 92
# As BGR, by Origin. The page adds them to the picture.
ORIGIN_TINTS = (110 * ORIGIN_COLOURS[:, ::-1]).astype(np.uint8)
MATTE_TINTS = np.array([(0, 0, 0), *[(0, 0, 130)] * (len(ORIGIN_COLOURS) - 1)], np.uint8)


def write_preview(
    path: Path, before: Image, after: Image, origin: Mask, window: Window, view: DisplayTransform
) -> PreviewLayout:
    """Write the preview of the display window's images, with details of `window` within them.

    `origin` covers only `window`.
    """
    step = -(-max(before.shape[:2]) // MAX_OVERVIEW_SIDE_PIXELS)
    convert_image = view.fix_exposure(before)
    overview = convert_image(before[::step])  # half the work of filtering both axes
    size = -(-overview.shape[1] // step), len(overview)
    overview = cv2.resize(overview, size, interpolation=cv2.INTER_AREA)
    images = [cv2.cvtColor(overview, cv2.COLOR_RGB2BGR)]
    if not window.is_empty:
        pair = (convert_image(image[window.slices]) for image in (before, after))
        details = [cv2.cvtColor(image, cv2.COLOR_RGB2BGR) for image in pair]
        if (zoom := MAX_DETAIL_SIDE_PIXELS / max(window[2:])) < 1:
            size = max(1, round(window.width * zoom)), max(1, round(window.height * zoom))
            details = [cv2.resize(each, size, interpolation=cv2.INTER_AREA) for each in details]
        small_origin = origin[:: 2 * step, :: 2 * step] if step > 1 else origin
        images += [*details, *(t.take(small_origin, axis=0) for t in (ORIGIN_TINTS, MATTE_TINTS))]
    images = list(map(_add_border, images))
    tiles = _arrange_tiles(images)
    atlas = np.zeros((*Window.from_windows(tiles).shape, 3), np.uint8)
    for tile, image in zip(tiles, images, strict=True):
        atlas[tile.slices] = image
    jpeg = cv2.imencode(".jpg", atlas, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1]
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(jpeg.data)
    return PreviewLayout(window, [tile.expand_window(-BORDER_PIXELS) for tile in tiles])


def _add_border(image: Image) -> Image:
    width = BORDER_PIXELS
    return cv2.copyMakeBorder(image, width, width, width, width, cv2.BORDER_REPLICATE)


def _arrange_tiles(images: list[Image]) -> list[Window]:
    """Return a window for each image, in rows that are no wider than the widest."""
    row_width, tiles, x, y = max(image.shape[1] for image in images), list[Window](), 0, 0
    for image in images:
        if x + image.shape[1] > row_width:
            x, y = 0, _round_up(Window.from_windows(tiles).height)
        tiles.append(Window(x, y, image.shape[1], len(image)))
        x = _round_up(x + image.shape[1])
    return tiles


def _round_up(position: int) -> int:
    return -(-position // BLOCK_PIXELS) * BLOCK_PIXELS
