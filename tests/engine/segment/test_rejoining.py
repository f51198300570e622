"""A pass from a correction uses the earlier track once the correction has died out."""

from itertools import islice

import numpy as np

from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.detection import Detection
from cleanplate.engine.segment.logit_mask import LogitMask
from cleanplate.engine.segment.trackers.rejoining import REJOIN, rejoin_pass

FRAME_COUNT = 40


def make_detection(has_part=False, predicted_iou=0.9):
    logits = np.full((40, 40), -5, np.float32)
    logits[10:30, 10:30] = 5
    logits[20, 30:38] = 5 if has_part else -5  # one cell wide, as a rope is
    return Detection(LogitMask.from_logits(Window(0, 0, 160, 160), logits), predicted_iou)


def run_pass(part_frame_count, earlier):
    """Return whether each result is the pass's own, and the number of frames that it tracked."""
    own = [make_detection(index < part_frame_count) for index in range(FRAME_COUNT)]
    remaining = iter(own)
    detections = rejoin_pass(make_detection(True), remaining, iter(earlier), lambda: None)
    results = list(islice(detections, FRAME_COUNT))
    is_own = [result is expected for result, expected in zip(results, own, strict=True)]
    return is_own, FRAME_COUNT - len(list(remaining))


def test_tracking_stops_after_a_brief_correction():
    count = 3 + REJOIN.agreeing_frames
    is_own, tracked_count = run_pass(3, [make_detection()] * (FRAME_COUNT + 1))
    assert tracked_count == count
    assert is_own == [True] * count + [False] * (FRAME_COUNT - count)


def test_a_lasting_thin_part_is_tracked_to_the_end():
    assert all(run_pass(FRAME_COUNT, [make_detection()] * (FRAME_COUNT + 1))[0])


def test_the_pass_resumes_where_the_earlier_track_is_uncertain_or_ends():
    reliable, count = [make_detection()] * 21, REJOIN.agreeing_frames
    for earlier in reliable, [*reliable, make_detection(predicted_iou=0.3), *reliable]:
        is_own = run_pass(0, earlier)[0]
        assert is_own == [True] * count + [False] * (20 - count) + [True] * (FRAME_COUNT - 20)
