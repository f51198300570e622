"""Resolve conflicts between tracks: where two cover one object, the less regular track yields."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, groupby
from typing import NamedTuple

import numpy as np

from cleanplate.engine.segment.detection import DetectionStore
from cleanplate.engine.segment.logit_mask import LogitMask, estimate_overlap, merge_masks
from cleanplate.engine.segment.trackers.object_track import ObjectTrack


class ConflictParameters(NamedTuple):
    """The detection and classification of overlaps between two objects."""

    min_overlap_fraction: float = 0.35  # of the smaller mask
    context_frames: int = 8  # regularity is measured this far on each side of a conflict's start
    max_crossing_frames: int = 12  # a longer conflict is an identity switch
    min_area_ratio: float = 0.5  # a relatively smaller mask may be in front, so it is kept


CONFLICT = ConflictParameters()


def resolve_conflicts(tracks: Sequence[ObjectTrack], stores: Mapping[str, DetectionStore]) -> None:
    """Update `stores` in place, for the `tracks` of one subshot.

    In a crossing the front object's mask is subtracted from the other. After an identity switch
    the losing object is tracked again, with the winner as a competing mask.
    """
    winners: dict[str, list[DetectionStore]] = {track.name: [] for track in tracks}
    for pair in combinations(tracks, 2):
        subshot, (first, second) = pair[0].subshot, (stores[track.name] for track in pair)
        conflicts = {n for n in subshot if is_conflict(first[n].object_mask, second[n].object_mask)}
        keyframes = {frame for track in pair for frame in track.prompts}
        if keyframes & conflicts:  # the artist intends the overlap
            continue
        groups = groupby(subshot, conflicts.__contains__)
        for frames in (list(group) for has_conflict, group in groups if has_conflict):
            start = min(frames, key=lambda n: min(abs(n - keyframe) for keyframe in keyframes))
            nearby = range(start - CONFLICT.context_frames, start + CONFLICT.context_frames + 1)
            winner, loser = sorted(
                pair, key=lambda t: _measure_irregularity(stores[t.name], nearby)
            )
            front, back = stores[winner.name], stores[loser.name]
            if len(frames) > CONFLICT.max_crossing_frames or {subshot[0], subshot[-1]} & {*frames}:
                winners[loser.name].append(front)
                loser.track_subshot(back, partial(_merge_frame_masks, winners[loser.name]))
                break
            for frame in frames:
                mask, front_mask = back[frame].object_mask, front[frame].object_mask
                if mask.area > CONFLICT.min_area_ratio * front_mask.area:
                    back[frame] = replace(back[frame], object_mask=mask.subtract_mask(front_mask))


def is_conflict(first: LogitMask, second: LogitMask) -> bool:
    """Return whether two non-empty masks overlap by more than `min_overlap_fraction`."""
    min_overlap = CONFLICT.min_overlap_fraction * min(first.area, second.area)
    return estimate_overlap(first, second) > min_overlap > 0


def _merge_frame_masks(stores: Sequence[DetectionStore], frame: int) -> LogitMask:
    return merge_masks([store[frame].object_mask for store in stores])


def _measure_irregularity(store: DetectionStore, frames: range) -> float:
    """Return the summed change of log area and of velocity, which occlusion increases."""
    masks = [mask for frame in frames if not (mask := store[frame].object_mask).is_empty]
    if len(masks) < 3:
        return np.inf
    areas = np.array([mask.area for mask in masks])
    accelerations = np.diff([mask.centroid for mask in masks], 2, axis=0)
    velocity_change = np.linalg.norm(accelerations, axis=1).sum() / np.sqrt(np.median(areas))
    return float(np.abs(np.diff(np.log(areas))).sum() + velocity_change)
