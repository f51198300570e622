"""The clone and patch methods, and the choice that `auto` makes."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from dynamic_shots import (
    BOX,
    CYAN,
    compute_fraction,
    make_matte,
    make_rock,
    make_water,
    measure_change,
    measure_contrast,
    remove_cached,
    remove_uncached,
)
from hypothesis import given
from hypothesis import strategies as st

from cleanplate.cl_kernels.device import Device
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import convert_to_dtype, convert_to_float
from cleanplate.engine.remove.methods import chunk_volume, volumetric
from cleanplate.errors import Cancelled


@pytest.mark.parametrize("method", ["auto", "patch"])
def test_water_keeps_its_contrast_and_speed_across_a_chunk_boundary(method):
    ground_truth, mattes = make_water(36), make_matte(36)
    result = remove_uncached(ground_truth, mattes, method=method)
    assert np.array_equal(result[~mattes], ground_truth[~mattes])
    assert abs(result[BOX].mean() - ground_truth[BOX].mean()) < 0.02
    for measure in measure_contrast, measure_change:
        ratios = measure(result) / measure(ground_truth).mean()
        assert 0.8 < ratios.mean() < 1.25
        assert ratios.min() > 0.65 and ratios.max() < 1.45


def test_auto_leaves_a_rigid_grainy_background_to_propagation():
    ground_truth = make_rock(12) + np.random.default_rng(0).normal(
        0, 0.02, (12, 112, 176, 3)
    ).astype("f4")
    assert np.array_equal(
        remove_uncached(ground_truth, make_matte(12)),
        remove_uncached(ground_truth, make_matte(12), method="propagate"),
    )


def test_auto_uses_patches_only_on_the_water_below_a_shore():
    ground_truth, mattes = (
        np.hstack([make_rock(12), make_water(12)]),
        np.zeros((12, 224, 176), bool),
    )
    mattes[:, 20:204, 76:100] = True
    origin = remove_uncached(ground_truth, mattes, view="origin")[..., 76:100, :]
    assert compute_fraction(origin[:, 20:70], CYAN) == 0
    assert compute_fraction(origin[:, 150:204], CYAN) == 1


def test_patches_find_a_background_that_other_frames_show():
    ground_truth, mattes = make_rock(16), make_matte(16, np.s_[5:11, 40:76, 68:108])
    result = remove_uncached(ground_truth, mattes, method="patch")
    assert np.abs(result - ground_truth)[mattes].mean() < 0.015  # unrelated rock differs by 0.08


@pytest.mark.parametrize("method", ["clone", "patch", "embed"])
def test_threads_numbering_and_an_interrupted_solve_change_nothing(method):
    ground_truth, mattes = make_water(32), make_matte(32, np.s_[:, 48:64, 76:96])
    expected = remove_uncached(ground_truth, mattes, method=method, threads=1)
    assert np.array_equal(
        remove_uncached(ground_truth, mattes, method=method, threads=3, first_frame=7), expected
    )
    records = sorted(Path(os.environ["CLEANPLATE_CACHE"]).glob("*/fr*.npz"))
    assert len(records) == 32
    for record in records[15], *records[25:]:
        record.unlink()
    assert np.array_equal(remove_cached(ground_truth, mattes, method=method), expected)


@pytest.mark.parametrize("method", ["clone", "patch", "embed"])
def test_nothing_is_copied_from_avoided_pixels_or_excluded_frames(method):
    ground_truth, avoid = make_water(10), make_matte(10, np.s_[:, :, :50])
    marker = np.zeros((*avoid.shape, 1), np.float32)
    marker[avoid], marker[6:] = 1, 1
    frames = np.concatenate([ground_truth, marker], axis=-1)
    result = remove_uncached(
        frames, make_matte(10), method=method, avoid=avoid, sources="0-5", first_frame=0
    )
    assert np.abs(result[BOX][:6, ..., 3]).max() < 1e-3


def test_a_volume_over_the_budget_is_searched_downsampled_and_splatted_at_full_size(monkeypatch):
    parameters = replace(chunk_volume.PARAMETERS, max_voxels=100_000)
    monkeypatch.setattr(chunk_volume, "PARAMETERS", parameters)
    monkeypatch.setattr(chunk_volume, "MAX_RESIDENT_BYTES", 0)
    ground_truth = make_water(10)
    result = remove_uncached(ground_truth, make_matte(10), method="patch")
    detail = [np.diff(frames[BOX], axis=1).std() for frames in (result, ground_truth)]
    assert 0.8 < detail[0] / detail[1] < 1.25


@pytest.mark.parametrize("method", ["clone", "patch", "embed"])
@pytest.mark.parametrize(
    ("frame_count", "crop", "channels", "dtype"),
    [(1, 112, 3, "f4"), (2, 13, 1, "u1"), (3, 41, 2, "u2"), (6, 70, 4, "f2")],
)
def test_unusual_sizes_and_pixel_types_are_filled(method, frame_count, crop, channels, dtype):
    ground_truth = convert_to_dtype(
        make_water(frame_count)[:, :crop, : crop + 3, [0, 1, 2, 0][:channels]], dtype
    )
    mattes = make_matte(frame_count, np.s_[:, : crop // 3, crop // 2 :])[:, :crop, : crop + 3]
    result = remove_uncached(ground_truth, mattes, method=method)
    assert np.array_equal(result[~mattes], ground_truth[~mattes])
    # The ripples in so small a hole are unpredictable, so the reference is the water around it.
    pixels = result[mattes], ground_truth[~mattes]
    assert np.allclose(*(convert_to_float(each).mean(axis=0) for each in pixels), atol=0.12)


def test_a_cancelled_solve_stops_inside_the_patch_search(monkeypatch):
    searches = []
    launch_kernel = Device.launch_kernel
    monkeypatch.setattr(
        Device,
        "launch_kernel",
        lambda *a: (searches.append(a[1].startswith("search")), launch_kernel(*a)),
    )
    monkeypatch.setattr(
        ExecutionContext, "check_cancelled", lambda context: _cancel_if(any(searches))
    )
    with pytest.raises(Cancelled):
        remove_uncached(make_rock(8), make_matte(8, np.s_[3:5, 40:76, 68:108]), method="patch")
    assert sum(searches) == 1


def _cancel_if(condition):
    if condition:
        raise Cancelled


@given(st.sets(st.integers(3, 150), max_size=100))
def test_temporal_chunks_cover_their_frames_and_overlap_in_pairs(requested):
    chunks = volumetric.plan_temporal_chunks(sorted(requested), range(3, 151))
    chunk_counts = np.bincount([frame for frames in chunks for frame in frames], minlength=152)
    assert (
        chunk_counts[sorted(requested)].all()
        and chunk_counts.max() <= 2
        and not chunk_counts[[2, 151]].any()
    )
    assert all(len(frames) <= volumetric.PARAMETERS.max_frames for frames in chunks)
