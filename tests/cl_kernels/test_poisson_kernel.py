"""The multigrid kernel against a dense linear solve."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cleanplate.cl_kernels.compat import POCL_PLATFORM
from cleanplate.cl_kernels.discovery import open_device
from cleanplate.engine.poisson import CONSTRAINT_WEIGHT, interpolate_field, solve_poisson


def build_laplacian(row_count, column_count):
    rows, columns = (np.diff(np.eye(length), axis=0) for length in (row_count, column_count))
    return np.kron(rows.T @ rows, np.eye(column_count)) + np.kron(
        np.eye(row_count), columns.T @ columns
    )


def interpolate_exactly(values, weights):
    matrix = build_laplacian(*weights.shape) + np.diag(weights.ravel())
    right_hand_side = (weights[..., None] * values).reshape(weights.size, -1)
    return np.linalg.solve(matrix, right_hand_side).reshape(values.shape)


@settings(max_examples=25)
@given(st.integers(1, 23), st.integers(2, 23), st.integers(0, 99))
def test_multigrid_converges_to_the_exact_solution(row_count, column_count, seed):
    rng, shape = np.random.default_rng(seed), (row_count, column_count)
    values = rng.standard_normal((*shape, 3), np.float32)
    weights = rng.random(shape, np.float32) * (rng.random(shape) < 0.3)
    weights[0, 0] = 1
    field = interpolate_field(open_device(), values, weights, cycle_count=40)
    np.testing.assert_allclose(field, interpolate_exactly(values, weights), atol=2e-3, rtol=0)


def test_the_cross_term_couples_the_first_two_components():
    device, rng = open_device(), np.random.default_rng(0)
    diagonal, right_hand_side = 0.5 + rng.random((2, 6, 9, 4), np.float32)
    cross_term = 0.4 * rng.random((6, 9), np.float32)
    coupling = np.diag(cross_term.ravel())
    x, y = (build_laplacian(6, 9) + np.diag(diagonal[..., axis].ravel()) for axis in (0, 1))
    expected = np.linalg.solve(
        np.block([[x, coupling], [coupling, y]]), right_hand_side.transpose(2, 0, 1)[:2].ravel()
    )
    system = map(device.upload_array, (diagonal, cross_term, right_hand_side))
    solution = solve_poisson(device, *system, cycle_count=20)
    np.testing.assert_allclose(solution.transpose(2, 0, 1)[:2].ravel(), expected, atol=1e-4)


def test_one_cycle_interpolates_a_plane_across_a_wide_hole():
    plane = (np.add.outer(np.arange(90.0), 2 * np.arange(120.0)) / 100)[..., None].astype("f")
    weights = np.full((90, 120), CONSTRAINT_WEIGHT, np.float32)
    weights[15:75, 20:100] = 0
    field = interpolate_field(open_device(), plane, weights)
    np.testing.assert_allclose(field, plane, atol=0.03, rtol=0)


@pytest.mark.parametrize("group_size", [7, 64])
def test_the_solution_does_not_depend_on_the_work_group_size(group_size, monkeypatch):
    device, rng = open_device(), np.random.default_rng(0)
    values, weights = rng.random((2, 3, 37, 21, 4), np.float32)
    if POCL_PLATFORM in device.name:
        pytest.skip("the kernel is built without barriers")
    fields = []
    for size in 1, group_size:
        monkeypatch.setattr(device, "get_work_group_size", lambda _, size=size: size)
        fields.append(interpolate_field(device, values, weights))
    np.testing.assert_allclose(*fields, atol=1e-6, rtol=0)


def test_a_batch_on_all_cores_equals_each_problem_alone():
    device, rng = open_device(), np.random.default_rng(0)
    values, weights = rng.random((2, 5, 10, 12, 4), np.float32)
    expected = [interpolate_field(device, *pair, 20) for pair in zip(values, weights, strict=True)]
    with device.use_all_cores():
        batch = interpolate_field(device, values, weights, 20)
    assert np.array_equal(batch, expected)
    exact = interpolate_exactly(values[4, ..., 3:], weights[4, ..., 3])
    np.testing.assert_allclose(batch[4, ..., 3:], exact, atol=1e-4)
