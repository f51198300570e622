"""The translation of the scene through a run of frames."""

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Points
from cleanplate.engine.remove.results import MotionLayer


def compute_camera_path(background: MotionLayer, frames: range) -> Points:
    """Return (frames, 2): the cumulative translation of the scene at the centre of each grid."""
    path = np.zeros((len(frames), 2))
    for index, frame in enumerate(frames[:-1]):
        centre = background.get_grid(frame).nodes.mean(axis=(0, 1), dtype=np.float64)[None, None]
        step = cv2.perspectiveTransform(centre, background.pairs.homographies[frame]) - centre
        path[index + 1] = path[index] + step[0, 0]
    return path
