"""A finished solve: one record for each frame, with the hashes of its inputs and its metadata."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.storage.files import OutputExistsError, write_atomically
from cleanplate.engine.storage.hashing import hash_array, hash_json
from cleanplate.engine.storage.store import Record, RecordStore
from cleanplate.errors import CleanplateError, explain_os_error

FORMAT_VERSION = 1
MANIFEST_NAME = "solve.json"
_RECORD_ID_KEY = "seal"  # in each saved record: "<solve_id>-<index>"


class _VersionHeader(msgspec.Struct):
    """The part of solve.json that every format version has."""

    version: int = msgspec.field(name="version")


class _Manifest(_VersionHeader):
    """The schema of solve.json. Each node has a schema of its own for `metadata`."""

    node: str = msgspec.field(name="node")
    first_and_last_frame: tuple[int, int] = msgspec.field(name="frames")
    frame_hashes: dict[str, list[str]] = msgspec.field(name="prints")
    metadata: dict[str, Any] = msgspec.field(name="facts")
    solve_id: str = msgspec.field(name="seal")

    def __post_init__(self) -> None:
        first, last = self.first_and_last_frame
        hash_counts = set(map(len, self.frame_hashes.values()))
        if last < first or "plate" not in self.frame_hashes or hash_counts != {last - first + 1}:
            raise ValueError("`prints` needs one hash for each frame of the plate and each input")


class MissingRecordError(CleanplateError):
    """A record of a solve was deleted or damaged. Solving again restores it."""


def get_record_name(index: int) -> str:
    """Return the record name for the frame at `index` in the shot, whatever its frame number."""
    return f"frame-{index:06d}"


@dataclass(frozen=True)
class Solve:
    """All that a node needs to render any of `frames` from that frame's plate."""

    node: str  # "segment" or "remove"
    store: RecordStore
    frames: range
    frame_hashes: dict[str, list[str]]  # for each input's name, the hash of each full frame
    metadata: dict[str, Any]  # JSON values: the settings, the cuts and the node's measurements
    solve_id: str = ""  # of a saved solve; each record repeats it, so two solves cannot be mixed
    unsolved_frames: frozenset[int] = frozenset()  # of a partial solve, which cannot be saved

    def read_record(self, frame: int) -> Record:
        """Return the record for the frame number `frame`, or raise MissingRecordError."""
        index = self.frames.index(frame)
        record = self.store.read_record(get_record_name(index))
        if record is None or (
            self.solve_id and str(record.pop(_RECORD_ID_KEY, "")) != f"{self.solve_id}-{index}"
        ):
            raise MissingRecordError(
                f"frame {frame} of the solve in {self.store.directory} is missing or damaged: "
                "delete that solve and solve again"
            )
        return record

    def matches_input(self, name: str, frame: int, image: Image) -> bool:
        """Return whether `image`, a full frame of the input `name`, is the one that was solved."""
        return self.frame_hashes[name][self.frames.index(frame)] == hash_array(image)

    def save_copy(self, directory: Path) -> "Solve":
        """Copy the solve to `directory` and return the copy.

        The manifest is written last, so an interrupted copy is not a solve. Only the records of
        such a copy are replaced: any other file in the way, or another solve, is an error.
        """
        metadata = json.loads(json.dumps(self.metadata))  # numpy's floats become Python's
        frame_bounds = self.frames[0], self.frames[-1]
        manifest = _Manifest(
            FORMAT_VERSION, self.node, frame_bounds, self.frame_hashes, metadata, ""
        )
        manifest.solve_id = hash_json(msgspec.to_builtins(manifest))
        copy = replace(self, store=RecordStore(directory), solve_id=manifest.solve_id)
        if not copy._is_published():
            for frame in self.frames:
                copy._copy_record(self, frame)
            try:
                with write_atomically(directory / MANIFEST_NAME, replace=False) as partial_path:
                    partial_path.write_text(json.dumps(msgspec.to_builtins(manifest)), "utf-8")
            except OutputExistsError:
                if not copy._is_published():
                    raise
        for frame in self.frames:
            try:
                copy.read_record(frame)
            except MissingRecordError:  # a job that lost the race to publish has replaced it
                copy._copy_record(self, frame)
        return copy

    @staticmethod
    def open_saved(directory: Path) -> "Solve | None":
        """Return the solve saved in `directory`, or None if it has no manifest."""
        path = directory / MANIFEST_NAME
        try:
            document = json.loads(path.read_bytes())  # msgspec's decoder would refuse NaN
            if msgspec.convert(document, _VersionHeader).version > FORMAT_VERSION:
                raise CleanplateError(
                    f"the solve in {directory} is from a newer Cleanplate: upgrade"
                )
            manifest = msgspec.convert(document, _Manifest)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise CleanplateError(
                f"cannot open the solve in {directory}: {explain_os_error(error)}"
            ) from None
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise CleanplateError(
                f"{path} is damaged or is not Cleanplate's ({error}): restore it, "
                "or solve into another directory"
            ) from None
        first, last = manifest.first_and_last_frame
        return Solve(
            manifest.node,
            RecordStore(directory),
            range(first, last + 1),
            manifest.frame_hashes,
            manifest.metadata,
            manifest.solve_id,
        )

    def _is_published(self) -> bool:
        """Return whether this solve's manifest is in its directory. Raise if another one is."""
        saved = Solve.open_saved(self.store.directory)
        if saved and saved.solve_id != self.solve_id:
            raise OutputExistsError(
                f"{self.store.directory} already holds another solve: use an empty directory"
            )
        return saved is not None

    def _copy_record(self, source: "Solve", frame: int) -> None:
        index = self.frames.index(frame)
        name = get_record_name(index)
        record = {**source.read_record(frame), _RECORD_ID_KEY: f"{self.solve_id}-{index}"}
        path = self.store.get_record_path(name)
        if not os.path.lexists(path):
            try:
                return self.store.write_record(name, record, replace=False)
            except OutputExistsError:
                pass  # a concurrent job is saving here too
        self._is_published()
        # Without hard links, an exclusive write reserves its name with an empty file.
        if path.is_symlink() or (
            path.stat().st_size and _RECORD_ID_KEY not in (self.store.read_record(name) or ())
        ):
            raise OutputExistsError(
                f"{path} is not a record of a Cleanplate solve: use an empty directory"
            )
        return self.store.write_record(name, record)
