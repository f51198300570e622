"""Turn the steps of a job's stages into one fraction that follows elapsed time."""

import threading
from collections import defaultdict
from collections.abc import Iterable

# The typical processor milliseconds for a frame, of each stage that always runs, in order.
STAGE_COSTS: dict[str, dict[str, float]] = {
    "segment": {"Reading": 50, "Tracking": 600, "Finding effects": 50, "Refining edges": 45},
    "remove": {
        "Reading mattes": 20,
        "Reading": 50,
        "Preparing": 15,
        "Estimating motion": 40,
        "Finding sources": 30,
        "Filling": 160,
    },
    "review": {"Reviewing": 25},
    "output": {"Writing": 25},
    "report": {"Reviewing": 25, "Measuring": 45},
}
# "Solving" stands for the stages from "Preparing" to "Filling", of several holes or chunks.
COMBINED_STAGE, FIRST_COMBINED, LAST_COMBINED = "Solving", "Preparing", "Filling"
STAGE_ALIASES = {"Encoding": "Writing"}
OPTIONAL_STAGE_COSTS = {"Synthesising": 200.0, "Training": 1000.0, "Inpainting": 30.0}
DEFAULT_STAGE_COST = 5.0


class ProgressEstimator:
    """The progress of a job that has the `parts` of STAGE_COSTS, in order. It is thread-safe.

    A stage may run once for each subshot, or not at all if it is cached. Each step takes its share
    of the cost that remains, so an unexpected stage slows the fraction and never reverses it.
    """

    def __init__(self, parts: Iterable[str]) -> None:
        self.parts = tuple(parts)
        self._costs = {n: cost for part in self.parts for n, cost in STAGE_COSTS[part].items()}
        self._coverage = defaultdict[str, float](float)  # the part of the shot that is done
        self._done_counts: dict[str, int] = {}
        self._frame_count, self._fraction, self._lock = 0, 0.0, threading.Lock()

    def record_step(self, stage: str, done_count: int, total_count: int) -> float:
        """Return the job's fraction once `stage` has done `done_count` of `total_count` steps."""
        with self._lock:
            self._frame_count = self._frame_count or total_count  # the first stage reads the shot
            previous_count, self._done_counts[stage] = self._done_counts.get(stage, 0), done_count
            step_count = done_count - previous_count * (previous_count <= done_count)
            name = "Tracking" if stage.startswith("Tracking") else STAGE_ALIASES.get(stage, stage)
            names, step_size = list(self._costs), 1 / max(total_count, self._frame_count, 1)
            cost = (OPTIONAL_STAGE_COSTS | self._costs).get(name, DEFAULT_STAGE_COST)
            if name == COMBINED_STAGE and LAST_COMBINED in names:
                name, step_size = LAST_COMBINED, 1 / total_count
                combined = names[names.index(FIRST_COMBINED) : names.index(name) + 1]
                cost = sum(self._costs[each] for each in combined)
            elif name == "Writing":  # it may have only some of the frames
                step_size = 1 / total_count
            self._coverage[name] += step_count * step_size
            for earlier in names[: names.index(name)] if name in names else ():
                self._coverage[earlier] = max(self._coverage[earlier], self._coverage[name])
            remaining = {n: each * max(1 - self._coverage[n], 0) for n, each in self._costs.items()}
            own_remainder = cost * step_size * (total_count - done_count)
            remaining[name] = max(remaining.get(name, 0), own_remainder)
            if work := cost * step_size * step_count:
                self._fraction += (1 - self._fraction) * work / (work + sum(remaining.values()))
            return min(self._fraction, 1)
