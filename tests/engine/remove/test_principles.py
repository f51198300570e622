"""Seeded property tests of the six principles in docs/architecture.md."""

import os
import shutil
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from remove_shots import make_disc_mattes, make_texture, paint_object, render_pan

import cleanplate
from cleanplate.cl_kernels.device import Device
from cleanplate.engine.image.arrays import convert_to_dtype

BACKGROUND = make_texture(0)
few_examples = settings(max_examples=6, phases=[Phase.generate])


@st.composite
def generate_shots(draw, types=("uint8", "uint16", "float16", "float32")):
    """Return a small shot of any size and length, with a soft matte that may touch the edge."""
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    frame_count, size = int(random.integers(1, 8)), tuple(random.integers(9, 90, 2).tolist())
    frames = render_pan(BACKGROUND, frame_count, random.uniform(-2, 4, 2), size)
    frames += random.normal(0, random.choice([0, 0.02]), frames.shape)
    start, radius = random.integers(0, size[::-1]), min(size) / random.uniform(3, 9)
    mattes = make_disc_mattes(frame_count, start, random.uniform(-4, 4, 2), radius, size)
    mattes[1:] &= random.random((frame_count - 1, 1, 1)) < 0.8
    plate = convert_to_dtype(paint_object(frames, mattes), draw(st.sampled_from(types)))
    return plate, mattes * random.uniform(0.01, 1, mattes.shape).astype(np.float32)


def remove_uncached(*arguments, **controls):
    os.environ["CLEANPLATE_CACHE"] = tempfile.mkdtemp(dir=os.environ["CLEANPLATE_CACHE"])
    return cleanplate.remove(*arguments, **controls)


def remove_to_array(*arguments, **controls):
    return np.stack(list(remove_uncached(*arguments, **controls)))


@few_examples
@given(generate_shots(), st.integers(-50, 2000), st.randoms(use_true_random=False))
def test_a_frame_depends_only_on_the_shot_and_the_controls(shot, first, random):
    expected = remove_to_array(*shot, threads=1)
    renumbered = remove_uncached(*shot, threads=3, first_frame=first)
    for index in random.sample(range(len(expected)), len(expected)):
        assert np.array_equal(renumbered[index], expected[index])
    for record in sorted(Path(os.environ["CLEANPLATE_CACHE"]).glob("*/*.npz")):
        if random.random() < 0.5:
            record.write_bytes(record.read_bytes()[: random.randrange(100)])
    assert np.array_equal(list(cleanplate.remove(*shot)), expected)
    shutil.rmtree(os.environ["CLEANPLATE_CACHE"])
    os.mkdir(os.environ["CLEANPLATE_CACHE"])  # noqa: PTH102
    assert np.array_equal(renumbered[0], expected[0])


@settings(few_examples, max_examples=2)
@given(st.integers(60, 100))
def test_work_is_independent_of_the_frame_size(position):
    def count_work_items(size):
        launches = []
        with pytest.MonkeyPatch.context() as patch:
            launch_kernel = Device.launch_kernel
            patch.setattr(
                Device,
                "launch_kernel",
                lambda *a: launches.append((a[1], np.prod(a[2]))) or launch_kernel(*a),
            )
            mattes = make_disc_mattes(5, (position, position), (6, 0), 8, size)
            remove_to_array(paint_object(render_pan(BACKGROUND, 5, (1, 0), size), mattes), mattes)
        conversions = "pack_grey", "pack_tone_mapped"  # each reads a whole frame once
        return sum(size for kernel, size in launches if kernel not in conversions)

    assert count_work_items((360, 640)) < 1.3 * count_work_items((200, 220))


@settings(few_examples, max_examples=1)
@given(st.integers(0, 9))
def test_memory_is_independent_of_the_frame_count(seed):
    def measure_peak_bytes(frame_count):
        frames, mattes = (
            render_pan(make_texture(seed), frame_count, (3, 0)),
            make_disc_mattes(frame_count, speed=(0, 0)),
        )
        tracemalloc.start()
        remove_uncached(frames, mattes, threads=1)[0]
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(3)  # imports
    assert measure_peak_bytes(104) < 1.25 * measure_peak_bytes(26) + 5e5


@settings(few_examples, max_examples=15)
@given(generate_shots())
def test_outside_the_matte_nothing_changes_and_inside_nothing_remains(shot):
    plate, mattes = shot
    result = remove_to_array(plate, mattes)
    assert result.dtype == plate.dtype
    assert np.isfinite(result).all()
    assert np.array_equal(result[mattes == 0], plate[mattes == 0])
    other = np.where(mattes[..., None] > 0, convert_to_dtype(np.float32(0.9), plate.dtype), plate)
    assert np.array_equal(
        remove_to_array(other, mattes, cuts="none"), remove_to_array(plate, mattes, cuts="none")
    )


@few_examples
@given(st.floats(2, 5000), st.floats(0.3, 0.6))
def test_values_are_never_clamped_or_quantised(white, black):
    ground_truth, mattes = (
        (render_pan(BACKGROUND, 8) - np.float32(black)) * np.float32(white),
        make_disc_mattes(8, speed=(8, 0)),
    )
    fill = remove_to_array(paint_object(ground_truth, mattes), mattes)[mattes]
    assert np.abs(fill - ground_truth[mattes]).mean() < 0.01 * white
    assert fill.min() < 0
    assert len(np.unique(fill)) > 0.9 * fill.size


@few_examples
@given(generate_shots(["float32"]), st.integers(1, 99))
def test_nothing_crosses_a_cut(shot, seed):
    plate, mattes = shot
    other = render_pan(3 * make_texture(seed, (140, 140)), len(plate), (1, 1), plate.shape[1:3])
    concatenated = np.concatenate([plate, other]), np.concatenate([mattes, mattes])
    result = remove_to_array(*concatenated, cuts=[len(plate)], clean={len(plate): other[0]})
    assert np.array_equal(result[: len(plate)], remove_to_array(plate, mattes, cuts="none"))
