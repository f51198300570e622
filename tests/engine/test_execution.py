"""Parallel loops keep their order, their bound on lookahead, and stop when cancelled."""

import itertools
import time

import pytest

from cleanplate.engine.execution import ExecutionContext
from cleanplate.errors import Cancelled


@pytest.mark.parametrize("threads", [1, 3])
def test_map_parallel_yields_in_order_with_bounded_lookahead(threads):
    started_items, progress = [], []

    def square_item(item):
        started_items.append(item)
        return item * item

    context = ExecutionContext(threads, report_progress=lambda *step: progress.append(step))
    for index, result in enumerate(context.map_parallel("Squaring", square_item, range(10))):
        assert result == index * index
        assert len(started_items) <= index + threads + 1
    assert progress == [("Squaring", count, 10) for count in range(11)]


def test_cancelling_stops_endless_iterators():
    context = ExecutionContext(2, is_cancelled=lambda: True)
    with pytest.raises(Cancelled):
        context.run_iterators("Counting", [itertools.count(), itertools.count()], 10)


@pytest.mark.parametrize("threads", [2, 6])
def test_tasks_share_the_threads_and_one_failure_stops_the_others(threads):
    thread_counts, context = [], ExecutionContext(threads)
    context.run_tasks("Solving", [lambda each: thread_counts.append(each.threads)] * 2)
    assert thread_counts == [min(threads, 3)] * 2

    def fail_task(_):
        raise ValueError

    def wait_until_cancelled(each):
        for _ in each.iterate_steps("Waiting", range(3000)):
            time.sleep(0.01)
        thread_counts.clear()

    with pytest.raises(ValueError):
        context.run_tasks("Solving", [fail_task, wait_until_cancelled])
    assert thread_counts
