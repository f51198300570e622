"""Alpha expansion, against exhaustive search."""

from itertools import product

import numpy as np
import pytest

from cleanplate.engine.inpainting.graph_cut import minimise_labelling


@pytest.mark.parametrize("seed", range(10))
def test_two_labels_reach_the_global_minimum(seed):
    random, nodes = np.random.default_rng(seed), np.arange(9).reshape(3, 3)
    edges = np.hstack([[g[:-1].ravel(), g[1:].ravel()] for g in (nodes, nodes.T)])
    costs, weights = random.integers(0, 20, (2, 9)).astype(float), random.integers(0, 9, 12)
    costs[seed % 2, seed % 9] = np.inf

    def compute_energy(labels):
        return costs[labels, range(9)].sum() + weights @ np.not_equal(*labels[edges])

    labels = minimise_labelling(costs, edges, lambda i, a, b: 1.0 * weights[i] * (a != b), 2, bool)
    expected = min(compute_energy(np.array(each)) for each in product(range(2), repeat=9))
    assert compute_energy(labels) == expected
