"""The cache: one record store for each computation, named by a hash of all its inputs."""

import atexit
import os
import re
import shutil
import tempfile
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cleanplate import directories
from cleanplate.engine.storage.files import get_partial_target
from cleanplate.engine.storage.hashing import hash_json
from cleanplate.engine.storage.store import CACHED_RECORD_SUFFIX, RecordStore
from cleanplate.errors import CleanplateError

# Raise this when a change to the engine alters what a store holds.
ENGINE_VERSION = 4
DEFAULT_LIMIT_GIGABYTES = 20
IN_USE_SECONDS = 600  # a store that another job used this recently is not evicted

_HASH_PATTERN = "[0-9a-f]{32}"
_STORE_PREFIX = "cleanplate-"
# Release 0.1.0 named a store by its hash alone, as other programs name their directories.
_RELEASE_RECORD_PATTERN = rf"((frame|(wide-)?motion)-\d{{6}}|facts|model|{_HASH_PATTERN})\.npz"
_RELEASE_ARRAY_NAMES = {"window.npy", "0.window.npy", "json.npy", "archive.npy"}


def read_limit_bytes() -> int:
    """Return the cache's size limit, from CLEANPLATE_CACHE_GB."""
    text = os.environ.get("CLEANPLATE_CACHE_GB") or str(DEFAULT_LIMIT_GIGABYTES)
    with suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return int(float(text) * 1e9)
    raise CleanplateError(f"CLEANPLATE_CACHE_GB cannot be {text!r}: give gigabytes, such as 50")


class CacheEntry(NamedTuple):
    """The part of one store's directory that Cleanplate wrote."""

    last_used: float  # seconds since the epoch
    size: int  # bytes
    directory: Path
    file_names: list[str]

    def delete_files(self) -> None:
        """Delete `file_names`, and then the directory if it is empty."""
        for name in self.file_names:
            (self.directory / name).unlink(missing_ok=True)
        with suppress(OSError):
            self.directory.rmdir()


@dataclass(frozen=True)
class Cache:
    """One job's view of a cache directory, which other jobs and programs may share."""

    directory: Path = field(default_factory=directories.get_solve_cache_directory)
    limit_bytes: int = field(default_factory=read_limit_bytes)
    _opened_stores: set[Path] = field(default_factory=set, compare=False)
    _stores_within_limit: set[Path] = field(default_factory=set, compare=False)

    def open_store(self, *key: object) -> RecordStore:
        """Return the store for a computation that depends on exactly the JSON values in `key`.

        If the cache is not writable, the store is in a directory that is deleted at exit.
        """
        name = _STORE_PREFIX + hash_json([ENGINE_VERSION, key])
        directory = self.directory / name
        try:
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()  # fails unless it is writable
            os.utime(directory)
        except OSError:
            directory = _create_fallback_directory() / name
            directory.mkdir(parents=True, exist_ok=True)
        self._opened_stores.add(directory)
        return RecordStore(directory, is_cached=True)

    def list_entries(self) -> list[CacheEntry]:
        """Return the stores, least recently used first, without any file or link of others."""
        entries = []
        for directory in self.directory.glob("*/"):
            with suppress(OSError, zipfile.BadZipFile):  # another job may be evicting it
                if (files := _list_owned_files(directory)) is not None:
                    size = sum(file.stat().st_size for file in files)
                    names = [file.name for file in files]
                    entries.append(CacheEntry(directory.stat().st_mtime, size, directory, names))
        return sorted(entries)

    def evict_entries(self, finished: bool = False) -> None:
        """Delete the least recently used stores until the cache is within `limit_bytes`.

        Stores that other jobs are using stay, and so do this job's unless `finished` is true.
        """
        if finished and self._opened_stores <= self._stores_within_limit:
            return  # listing a large cache is slow, and this job has opened no store since
        entries = self.list_entries()
        excess_bytes = sum(entry.size for entry in entries) - self.limit_bytes
        for entry in entries:
            is_stale = time.time() - entry.last_used > IN_USE_SECONDS
            is_idle = finished if entry.directory in self._opened_stores else is_stale
            if excess_bytes > 0 and is_idle:
                with suppress(OSError):  # it may be another user's
                    entry.delete_files()
                    excess_bytes -= entry.size
        if excess_bytes <= 0:
            self._stores_within_limit.update(self._opened_stores)

    def clear_entries(self) -> None:
        """Delete every store, in use or not."""
        for entry in self.list_entries():
            entry.delete_files()


def _list_owned_files(directory: Path) -> list[os.DirEntry[str]] | None:
    """Return the files that Cleanplate wrote in `directory`, or None if it is not a store."""
    match = re.fullmatch(f"({_STORE_PREFIX})?{_HASH_PATTERN}", directory.name)
    if not match or directory.is_symlink() or directory.is_junction():
        return None
    children = list(os.scandir(directory))
    files = [child for child in children if child.is_file(follow_symlinks=False)]
    if match[1]:
        return list(filter(_is_store_file, files))
    return files if files == children and _is_release_store(files) else None


def _is_store_file(file: os.DirEntry[str]) -> bool:
    """Return whether `file` is a record, a partial file or a journal entry (empty, hash-named)."""
    if file.name.endswith(CACHED_RECORD_SUFFIX) or get_partial_target(file.name):
        return True
    return bool(re.fullmatch(_HASH_PATTERN, file.name)) and file.stat().st_size == 0


def _is_release_store(files: list[os.DirEntry[str]]) -> bool:
    """Return whether all `files` are named like records of 0.1.0, and the first is one."""
    names = {file.name: file.path for file in files if not get_partial_target(file.name)}
    if not names or not all(re.fullmatch(_RELEASE_RECORD_PATTERN, name) for name in names):
        return False
    with zipfile.ZipFile(names[min(names)]) as archive:
        array_names = set(archive.namelist())
    # Only the records of a saved solve have a seal.
    return bool(array_names & _RELEASE_ARRAY_NAMES) and "seal.npy" not in array_names


@cache
def _create_fallback_directory() -> Path:
    directory = Path(tempfile.mkdtemp(prefix="cleanplate-cache-"))
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory
