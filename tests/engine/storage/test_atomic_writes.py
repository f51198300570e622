"""A file appears complete or not at all, and replace=False never replaces one."""

import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from cleanplate.engine.storage.files import OutputExistsError, write_atomically
from cleanplate.errors import MachineError


@pytest.fixture(params=["hard links", "no hard links"])
def file_system(request, monkeypatch):
    def refuse_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param == "no hard links":
        monkeypatch.setattr(Path, "hardlink_to", refuse_link)


def test_exactly_one_concurrent_exclusive_writer_succeeds(tmp_path, file_system):
    path, barrier = tmp_path / "frame.exr", threading.Barrier(4)

    def write_index(index):
        try:
            with write_atomically(path, replace=False) as partial_path:
                partial_path.write_text(str(index))
                barrier.wait(timeout=60)
        except OutputExistsError:
            return None
        return str(index)

    with ThreadPoolExecutor(4) as pool:
        successes = list(filter(None, pool.map(write_index, range(4))))
    assert successes == [path.read_text()]
    assert list(tmp_path.iterdir()) == [path]


def test_an_exclusive_write_keeps_a_dangling_symlink(tmp_path, file_system):
    path = tmp_path / "frame.exr"
    path.symlink_to(tmp_path / "target")
    with pytest.raises(OutputExistsError), write_atomically(path, replace=False) as partial_path:
        partial_path.write_text("new")
    assert list(tmp_path.iterdir()) == [path]
    assert path.is_symlink()


def test_a_failed_write_keeps_the_previous_file(tmp_path):
    path = tmp_path / "frame.exr"
    path.write_text("previous")
    with pytest.raises(MachineError, match="disk is full"), write_atomically(path) as partial_path:
        partial_path.write_text("incomplete")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous"
