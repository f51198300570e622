"""The fraction of a job that its stages' steps give."""

import pytest

from cleanplate.plugin.progress import STAGE_COSTS, ProgressEstimator


def run_stages(stages, frame_counts):
    """Return the fraction after each stage, for subshots of `frame_counts` after the first two."""
    estimator, fractions = ProgressEstimator(["remove"]), []
    runs = [(stage, sum(frame_counts)) for stage in stages[:2]]
    for stage, count in runs + [(stage, n) for n in frame_counts for stage in stages[2:]]:
        steps = [estimator.record_step(stage, done, count) for done in range(count + 1)]
        assert steps == sorted(steps) and steps[0] >= max(fractions, default=0)
        fractions.append(steps[-1])
    return fractions


def test_the_fraction_is_that_of_the_cost_however_the_shot_is_cut():
    costs = STAGE_COSTS["remove"]
    total, reading = sum(costs.values()), costs["Reading mattes"] + costs["Reading"]
    fractions = run_stages(list(costs), [30, 10])
    assert fractions[1] == pytest.approx(reading / total) and fractions[-1] == pytest.approx(1)
    assert fractions[len(costs) - 1] == pytest.approx((reading + 0.75 * (total - reading)) / total)


def test_an_unexpected_or_a_cached_stage_still_ends_at_one():
    fractions = run_stages(["Reading mattes", "Reading", "Synthesising", "Filling"], [20])
    assert fractions[-2] < 0.7 and fractions[-1] == pytest.approx(1)
