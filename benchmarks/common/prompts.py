"""Derive the prompts that a user would give from a ground-truth mask."""

import cv2
import numpy as np

from benchmarks.common.footage import FIRST_FRAME


def simulate_strokes(
    mask: np.ndarray, prompt: str, frame: int = FIRST_FRAME
) -> list[dict[str, object]]:
    """Return the strokes for a uint8 `mask`: a loose "outline", or one "stroke" along its axis."""
    if prompt == "outline":
        dilated = cv2.dilate(mask, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (25, 25)))
        contours = cv2.findContours(dilated, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        points = cv2.approxPolyDP(max(contours, key=cv2.contourArea), 6, closed=True)[:, 0].tolist()
    else:
        distance = cv2.distanceTransform(np.pad(mask, 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
        _, _, width, height = cv2.boundingRect(mask)
        oriented = distance if height >= width else distance.T
        rows = np.nonzero(oriented.max(1) > 0.25 * distance.max())[0]
        points = [[int(oriented[i].argmax()), int(i)] for i in rows[:: max(1, len(rows) // 8)]]
        points = points if height >= width else [point[::-1] for point in points]
    kind = "outline" if prompt == "outline" else "add"
    return [{"object": "thing", "frame": frame, "kind": kind, "points": points}]


def format_box(mask: np.ndarray) -> str:
    """Return the value of --box that bounds the non-zero pixels of `mask` on the first frame."""
    return "{}={},{},{},{}".format(FIRST_FRAME, *cv2.boundingRect(np.uint8(mask > 0)))
