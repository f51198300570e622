"""Which output files a job has written, so that it resumes and replaces no other job's."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cleanplate.engine.storage.files import write_atomically
from cleanplate.engine.storage.hashing import hash_json
from cleanplate.engine.storage.store import RecordStore
from cleanplate.errors import CleanplateError
from cleanplate.plugin.batch.graph import Graph
from cleanplate.plugin.batch.paths import get_file_signature
from cleanplate.plugin.controls import get_control_names


class Journal:
    """One empty file for each output that this job wrote from exactly these inputs.

    `frames` is None if jobs that differ only in the frames to write share the journal.
    """

    def __init__(self, graph: Graph, frames: Sequence[int] | None) -> None:
        job_spec, directory = graph.job_spec, graph.job_spec.solve_directory
        machine_controls = get_control_names(job_spec.command, "machine")  # a retry may differ
        controls = {n: v for n, v in job_spec.controls.items() if n not in machine_controls}
        document = job_spec.to_document() | {"controls": controls, "report": None, "frames": frames}
        key = [document, graph.input_signatures]
        if directory and (os.access(directory, os.W_OK) or not directory.exists()):
            self.store = RecordStore(directory / "written" / hash_json(key))
        else:
            self.store = graph.context.cache.open_store("written", key)

    def is_written(self, path: Path) -> bool:
        """Return whether the file at `path` is one that this job wrote."""
        return path.exists() and self._get_entry_path(path, path).exists()

    @contextmanager
    def write_file(self, path: Path, overwrite: bool) -> Iterator[Path]:
        """Do as `write_atomically`. The entry precedes the rename, so a kill orphans no file."""
        try:
            with write_atomically(path, replace=overwrite) as partial_path:
                yield partial_path
                with suppress(OSError):  # the output matters more than the ability to resume
                    self.store.directory.mkdir(parents=True, exist_ok=True)
                    self._get_entry_path(path, partial_path).touch()
        except CleanplateError:
            # A concurrent run of the same job, such as a farm's retry, may have finished first.
            if not self.is_written(path):
                raise

    def delete_entries(self, paths: Iterable[Path]) -> None:
        """Disown the files at `paths`: from now on this job needs --overwrite to replace them."""
        for path in paths:
            with suppress(OSError):
                self._get_entry_path(path, path).unlink()
        with suppress(OSError):
            self.store.directory.rmdir()

    def _get_entry_path(self, path: Path, content_path: Path) -> Path:
        return self.store.directory / hash_json([path.name, get_file_signature(content_path)])
