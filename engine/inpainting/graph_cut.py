"""Choose one label for each node of a graph by alpha expansion (Boykov, Veksler and Zabih 2001)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.intp]
CAPACITY_UNITS = 16  # for each unit of cost: the flow solver takes integers
MAX_COST = 1e4  # of one term, so that the total flow fits in 32 bits


def minimise_labelling(
    costs: NDArray[Any],
    edges: NDArray[Any],
    compute_seam_costs: Callable[[NDArray[Any], Labels, Labels], NDArray[Any]],
    cycle_count: int,
    check_cancelled: Callable[[], None],
) -> Labels:
    """Return the label of each node that minimises its cost plus the costs of the seams.

    `costs` is (labels, nodes), infinite where a label is forbidden. `edges` is (2, edges), of node
    indices. `compute_seam_costs(edge_indices, first_labels, second_labels)` returns the cost of
    those labels at the two ends of those edges: 0 for equal labels, and preferably a metric.
    """
    labels: Labels = costs.argmin(axis=0)
    nodes, (first, second) = np.arange(len(labels)), edges
    costs, is_allowed = np.minimum(costs, MAX_COST), np.isfinite(costs)
    seams = compute_seam_costs(np.arange(len(first)), labels[first], labels[second])
    order = np.argsort(-np.bincount(labels, minlength=len(costs)), kind="stable")
    for _ in range(cycle_count):
        for label in order:
            check_cancelled()
            is_free = is_allowed[label] & (labels != label)
            touched = np.flatnonzero(is_free[first] | is_free[second])
            if not is_free.any():
                continue
            a, b, expanded = first[touched], second[touched], np.full(len(touched), label)
            kept = seams[touched]
            a_moved = compute_seam_costs(touched, expanded, labels[b])
            b_moved = compute_seam_costs(touched, labels[a], expanded)
            change = costs[label] - costs[labels, nodes]
            is_inner = is_free[a] & is_free[b]
            # Each pair's cost is split into a term for each node and a symmetric capacity.
            capacity = is_inner * np.maximum(a_moved + b_moved - kept, 0) / 2
            a_change = np.where(is_inner, (a_moved - b_moved - kept) / 2, a_moved - kept)
            b_change = np.where(is_inner, (b_moved - a_moved - kept) / 2, b_moved - kept)
            change = change + np.bincount(a, a_change, len(nodes))
            change = change + np.bincount(b, b_change, len(nodes))
            inner: list[NDArray[Any]] = [values[is_inner] for values in (a, b, capacity)]
            is_moved = _cut_graph(change * is_free, *inner)
            labels[is_moved] = label
            cases = is_moved.take(a) + 2 * is_moved.take(b)
            seams[touched] = np.choose(cases, [kept, a_moved, b_moved, np.zeros_like(kept)])
        order = order[np.isin(order, labels)]
    return labels


def _cut_graph(
    change: NDArray[Any], first: NDArray[Any], second: NDArray[Any], capacity: NDArray[Any]
) -> NDArray[np.bool_]:
    """Return the smallest set of nodes that minimises its `change` plus the capacity leaving it."""
    # SciPy is slow to import, and most solves inpaint nothing.
    from scipy.sparse import csr_array  # type: ignore[import-untyped]
    from scipy.sparse.csgraph import (  # type: ignore[import-untyped]
        breadth_first_order,
        maximum_flow,
    )

    count = len(change)
    is_selected, nodes = np.zeros(count + 2, bool), np.arange(count)
    source, sink, is_gain = count, count + 1, change < 0
    if is_gain.any():
        rows = np.concatenate([first, second, np.where(is_gain, source, nodes)])
        columns = np.concatenate([second, first, np.where(is_gain, nodes, sink)])
        values = np.minimum(np.concatenate([capacity, capacity, np.abs(change)]), MAX_COST)
        units = np.rint(values * CAPACITY_UNITS).astype(np.int32)
        graph = csr_array((units, (rows, columns)), shape=(count + 2, count + 2))
        residual = (graph - maximum_flow(graph, source, sink).flow) > 0
        is_selected[breadth_first_order(residual, source, return_predecessors=False)] = True
    return is_selected[:count]
