"""The first pass over a plate, which hashes each frame and finds its subshots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched, groupby, pairwise

import numpy as np

from cleanplate.engine.boundaries.detection import DETECTION_KEY, find_boundaries
from cleanplate.engine.boundaries.thumbnails import ThumbnailSequence, compute_thumbnail
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.storage.hashing import hash_array, hash_json
from cleanplate.engine.storage.scratch import ScratchFile
from cleanplate.errors import CleanplateError

FRAMES_PER_RECORD = 64


@dataclass(frozen=True)
class PlateIndex:
    """The result of scanning a plate."""

    frame_hashes: list[str]  # of each frame's full canvas
    subshots: list[range]  # the frame numbers between consecutive boundaries
    thumbnails: ScratchFile  # by frame number: compute_thumbnail of the display window


def scan_plate(
    shot: Shot,
    cuts: Sequence[int] | None,
    context: ExecutionContext,
    read_ignored: Callable[[int], Mask] | None = None,
) -> PlateIndex:
    """Return the hashes and subshots of `shot`, reading each frame at most once.

    `cuts` holds the frame numbers that begin a subshot. If it is None, they are detected, and
    `read_ignored(frame)` gives the pixels (bool) of a thumbnail whose change is no jump cut.
    """
    first, last = shot.frames[0], shot.frames[-1]
    for cut in cuts or ():
        if cut not in shot.frames:
            raise CleanplateError(f"the cut at {cut} is outside the shot: use {first}-{last}")
    hashes, thumbnails = _index_frames(shot, context)
    if cuts is None:
        # A held frame correlates perfectly, so the motion after it would resemble a cut.
        distinct = [next(hold) for _, hold in groupby(shot.frames, hashes.get)]
        indices = find_boundaries(
            ThumbnailSequence(lambda index: thumbnails[distinct[index]], len(distinct)),
            context.cache.open_store("boundaries", shot.display, [hashes[n] for n in distinct]),
            read_ignored and (lambda index: read_ignored(distinct[index])),
        )
        cuts = [distinct[index] for index in indices]
    subshots = [range(*bounds) for bounds in pairwise(sorted({first, *cuts, last + 1}))]
    return PlateIndex([hashes[frame] for frame in shot.frames], subshots, thumbnails)


def _index_frames(shot: Shot, context: ExecutionContext) -> tuple[dict[int, str], ScratchFile]:
    """Return each frame's hash and thumbnail, from the cache where its signature is unchanged."""
    hashes: dict[int, str] = {}
    thumbnails = ScratchFile()

    def scan_frame(frame: int) -> tuple[str, Image]:
        image = shot.plate.read_window(frame, shot.canvas)
        return hash_array(image), compute_thumbnail(image[shot.display.slices])

    blocks, store = {}, None
    if signatures := shot.plate_signatures:
        # One frame is always decoded, so that a decoder which gives other pixels misses the cache.
        first = shot.frames[0]
        hashes[first], thumbnails[first] = scan_frame(first)
        key = DETECTION_KEY, hashes[first], shot.canvas, shot.display
        store = context.cache.open_store("scan", key)
        for block in batched(shot.frames, FRAMES_PER_RECORD):
            name = hash_json([signatures[frame] for frame in block])
            if (record := store.read_record(name)) is None:
                blocks[name] = block
                continue
            for index, frame in enumerate(block):
                hashes[frame] = str(record["hashes"][index])
                thumbnails[frame] = record["thumbnails"][index]
    unread = [frame for frame in shot.frames if frame not in hashes]
    for frame, result in zip(
        unread, context.map_parallel("Reading", scan_frame, unread), strict=True
    ):
        hashes[frame], thumbnails[frame] = result
    for name, block in blocks.items():
        assert store
        images = np.stack([thumbnails[frame] for frame in block])
        store.write_record(name, {"hashes": [hashes[n] for n in block], "thumbnails": images})
    return hashes, thumbnails
