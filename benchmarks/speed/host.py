"""A generated EXR shot, and the tests' OpenFX host that reads it."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import OpenImageIO as oiio

from benchmarks.common.footage import FIRST_FRAME
from benchmarks.common.measure import REPOSITORY_ROOT
from cleanplate.plugin.media.source import open_source

sys.path.insert(0, str(REPOSITORY_ROOT / "tests" / "plugin" / "ofx"))
from ofx_host import Footage, Host, Quirks

__all__ = ["DecodedFrames", "Footage", "generate_shot", "open_host"]

HD_SIZE = 1920, 1080


def open_host(directory: Path) -> Host:
    """Load the bundle that is installed in `directory`."""
    return Host(directory / "Cleanplate.ofx.bundle", Quirks(shares_images=True))


def generate_shot(
    directory: Path, frame_count: int, depth: str, size: tuple[int, int] = HD_SIZE
) -> None:
    """Write plate/ and matte/: a grainy pan over a texture, which an ellipse crosses.

    `depth` is "half" or "float", and `size` is (width, height).
    """
    rng = np.random.default_rng(0)
    (width, height), scale = size, size[0] / HD_SIZE[0]
    texture_size = width + 4 * frame_count, height
    octaves = (rng.random((height // k, texture_size[0] // k, 3), np.float32) for k in (3, 12, 60))
    texture = sum(cv2.resize(x, texture_size, interpolation=cv2.INTER_CUBIC) for x in octaves) / 5
    for index in range(frame_count):
        matte = np.zeros((height, width), np.float32)
        x = 1400 - abs(18 * index % 1800 - 900)  # a triangle wave
        centre, axes = (scale * np.array([[x, 600], [90, 220]])).astype(int).tolist()
        cv2.ellipse(matte, centre, axes, 0, 0, 360, 1, -1)
        plate = np.where(matte[..., None] > 0, 0.8, texture[:, 4 * index : 4 * index + width])
        plate += 0.004 * rng.standard_normal(plate.shape, np.float32)
        for name, image in ("plate", plate), ("matte", matte[..., None]):
            path = directory / name / f"{name}.{FIRST_FRAME + index}.exr"
            path.parent.mkdir(parents=True, exist_ok=True)
            oiio.ImageBuf(image).write(str(path), depth)


class DecodedFrames(Sequence[np.ndarray]):
    """A host's Read node: it decodes a sequence on `pool`, to float32 with RGB as RGBA."""

    def __init__(self, path: Path, pool: ThreadPoolExecutor) -> None:
        self.source = open_source(path)
        self._futures = [pool.submit(self._decode_frame, frame) for frame in self.source.frames]

    def _decode_frame(self, frame: int) -> np.ndarray:
        image = self.source.read_frame(frame)
        self.file_dtype = image.dtype
        if image.dtype == np.float16:  # numpy converts slowly, unlike a host's C++
            image = np.atleast_3d(cv2.add(image, 0, dtype=cv2.CV_32F))
        return cv2.cvtColor(image, cv2.COLOR_RGB2RGBA) if image.shape[2] == 3 else image

    def __len__(self) -> int:
        return len(self._futures)

    def __getitem__(self, index):
        return self._futures[index].result()
