"""Temporary arrays, also on a full disk."""

import gc
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from cleanplate.engine.image.window import Window
from cleanplate.engine.storage.scratch import HAS_POSITIONAL_IO, DiskCachedClip, ScratchFile
from cleanplate.errors import MachineError


@contextmanager
def limit_file_size(byte_count):
    resource = pytest.importorskip("resource")
    original = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original)


@pytest.mark.parametrize("has_positional_io", sorted({False, HAS_POSITIONAL_IO}))
def test_arrays_and_rows_are_read_back(monkeypatch, has_positional_io):
    monkeypatch.setattr("cleanplate.engine.storage.scratch.HAS_POSITIONAL_IO", has_positional_io)
    scratch, array = ScratchFile(), np.arange(24, dtype=np.float16).reshape(4, 6)
    scratch["empty"], scratch["array"] = array[:0], array * 2
    scratch["array"] = array
    assert scratch.size == array.nbytes
    assert scratch["empty"].shape == (0, 6)
    assert np.array_equal(scratch.read_rows("array", 1, 2), array[1:3])


def test_a_full_disk_raises_once_and_not_in_the_finalizer(monkeypatch):
    unraisable_errors = []
    monkeypatch.setattr(sys, "unraisablehook", unraisable_errors.append)
    scratch = ScratchFile()
    with limit_file_size(100):
        with pytest.raises(MachineError, match=r"TMPDIR.*disk is full"):
            scratch["array"] = np.ones(200, np.uint8)
        assert "array" not in scratch
        del scratch
        gc.collect()
    assert unraisable_errors == []


def test_a_disk_cached_clip_reads_its_source_again_when_the_disk_is_full():
    canvas, read_frames = Window(0, 0, 10, 10), []

    def read_window(frame, window):
        read_frames.append(frame)
        return np.full(window.shape, frame, np.uint8)

    clip = DiskCachedClip(SimpleNamespace(read_window=read_window), canvas)
    with limit_file_size(150):
        values = [clip.read_window(frame, canvas).mean() for frame in (1, 2, 1, 2)]
    assert values == [1, 2, 1, 2]
    assert read_frames == [1, 2, 2]
