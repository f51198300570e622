"""Choose one candidate mask on each frame, for the cheapest complete track (Le 2019, 3.3.5)."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


def link_candidates(cost_tables: Iterable[NDArray[np.float64]]) -> list[int]:
    """Return the index of the candidate on each frame along the shortest path.

    Each frame has a table of positive costs, shaped (previous frame's candidates, its candidates).
    The first frame's table has one row.
    """
    from scipy.sparse import coo_array  # type: ignore[import-untyped]
    from scipy.sparse.csgraph import dijkstra  # type: ignore[import-untyped]

    weights, sources, targets, offsets = [], [], [], [0]  # `offsets` has each frame's first node
    for table in cost_tables:
        rows, columns = np.indices(table.shape).reshape(2, -1)
        offsets.append(offsets[-1] + len(table))
        weights.append(table.ravel())
        sources.append(offsets[-2] + rows)
        targets.append(offsets[-1] + columns)
    node_count = int(targets[-1][-1]) + 1
    edges = np.concatenate(sources).astype(np.int32), np.concatenate(targets).astype(np.int32)
    graph = coo_array((np.concatenate(weights), edges), (node_count, node_count))
    distances, predecessors = dijkstra(graph.tocsr(), indices=0, return_predecessors=True)
    node, path = offsets[-1] + int(distances[offsets[-1] :].argmin()), []
    for offset in reversed(offsets[1:]):
        path.append(node - offset)
        node = int(predecessors[node])
    return path[::-1]
