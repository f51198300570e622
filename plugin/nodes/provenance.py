"""What a saved solve was made from, so that a stale one is never rendered."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.shot import Clip, Shot
from cleanplate.engine.storage.hashing import hash_array, hash_json
from cleanplate.engine.storage.solve import Solve
from cleanplate.errors import CleanplateError
from cleanplate.plugin.controls import ControlValues, get_control_names, get_job_controls
from cleanplate.plugin.legacy import DECODING_KEY, PROVENANCE_KEY
from cleanplate.plugin.nodes.inputs import NodeInputs
from cleanplate.plugin.strokes import encode_stroke

DECODING_VERSION = 2  # of the rules by which mattes, clean plates and strokes are read


class StoredInputs(msgspec.Struct):
    """The inputs other than the plate, in summary."""

    prompts_hash: str | None = msgspec.field(name="strokes", default=None)
    clean_plate_hashes: list[tuple[int, str]] = msgspec.field(name="clean plates", default=[])
    matte_names: list[str] = msgspec.field(name="mattes", default=[])


class StoredProvenance(msgspec.Struct):
    """The schema of a saved solve's provenance. The lists have one entry for each frame."""

    controls: dict[str, Any] = msgspec.field(name="controls", default={})  # and "layer"
    inputs: StoredInputs = msgspec.field(name="inputs", default_factory=StoredInputs)
    file_signatures: dict[str, list[str]] = msgspec.field(name="stamps", default={})
    matte_hashes: dict[str, list[str]] = msgspec.field(name="prints", default={})
    decoding_version: int = msgspec.field(name=DECODING_KEY, default=1)


def read_provenance(solve: Solve) -> StoredProvenance:
    """Return the provenance of a saved solve. It is empty for one that a host saved."""
    with suppress(msgspec.ValidationError):
        stored = msgspec.convert(solve.metadata.get(PROVENANCE_KEY, {}), StoredProvenance)
        frame_lists = *stored.file_signatures.values(), *stored.matte_hashes.values()
        has_every_matte = stored.matte_hashes.keys() == set(stored.inputs.matte_names)
        if has_every_matte and all(len(values) == len(solve.frames) for values in frame_lists):
            return stored
    raise CleanplateError(
        f"the solve in {solve.store.directory} is damaged: delete that directory and solve again"
    )


@dataclass(frozen=True)
class Provenance:
    """The present inputs of a node, to store with its solve or to compare with a saved one."""

    node_name: str
    shot: Shot
    inputs: NodeInputs
    values: ControlValues
    context: ExecutionContext

    def attach_to_solve(self, solve: Solve) -> Solve:
        """Return `solve` with this provenance in its metadata."""
        # The solve's own matte hashes may be of these mattes joined with tracked ones.
        mattes, frames = self.inputs.mattes, self.shot.frames
        items = [(clip, frame) for clip in mattes.values() for frame in frames]
        hashes = self._silent_context.map_parallel("", lambda item: self._hash_frame(*item), items)
        stored = StoredProvenance(
            controls=self._encode_controls() | {"layer": self.inputs.layer},
            inputs=self._encode_inputs(),
            file_signatures=dict(self.inputs.file_signatures),
            matte_hashes={name: [next(hashes) for _ in frames] for name in mattes},
            decoding_version=DECODING_VERSION,
        )
        return replace(
            solve, metadata=solve.metadata | {PROVENANCE_KEY: msgspec.to_builtins(stored)}
        )

    def verify_solve(self, solve: Solve) -> None:
        """Refuse a saved solve that was made from other frames, inputs or controls.

        If nothing marks the object, only the plate and what the user gave are compared.
        """
        if solve.frames != self.shot.frames:
            span = f"{solve.frames[0]}-{solve.frames[-1]}"
            raise _build_stale_error(solve, f"frames {span}", f"set the range to {span}")
        compares_all = self.inputs.marks_object(self.values)
        if compares_all and PROVENANCE_KEY not in solve.metadata:
            suggested_fix = "give no matte or strokes to render it as it is"
            raise _build_stale_error(solve, "a node in a host", suggested_fix)
        stored, inputs = read_provenance(solve), self._encode_inputs()
        for field in msgspec.structs.fields(StoredInputs):
            value = getattr(inputs, field.name)
            if getattr(stored.inputs, field.name) != value and (value or compares_all):
                raise _build_stale_error(solve, f"other {field.encode_name}", "restore them")
        controls = get_job_controls(self.node_name)
        for name, value in self._encode_controls().items():
            # A solve that was saved before a control existed counts as having its default.
            default = _encode_value(controls[name].parse_value(None))
            is_compared = compares_all or name in self.inputs.explicit_controls
            if is_compared and stored.controls.get(name, default) != value:
                raise _build_stale_error(solve, f"another {name}", f"set {name} as it was")
        self._verify_pixels(solve, stored)

    @property
    def _silent_context(self) -> ExecutionContext:
        return replace(self.context, report_progress=lambda *_: None)

    def _hash_frame(self, clip: Clip, frame: int) -> str:
        return hash_array(clip.read_window(frame, self.shot.canvas))

    def _encode_controls(self) -> dict[str, Any]:
        """Return the JSON value of each control that shapes the solve. A file gives its hash."""
        names = get_control_names(self.node_name, "solve")
        if self.node_name == "remove":  # what its Segment node renders is the hole
            upstream_names = get_control_names("segment", "solve", "render")
            names |= upstream_names - get_control_names("remove", "render")
        encoded = {}
        for name, control in get_job_controls(self.node_name).items():
            if name in names and name in self.values:
                encoded[name] = _encode_value(value := self.values[name])
                if control.names_file(value):
                    with control.explain_read_errors(value):
                        encoded[name] = hash_array(np.fromfile(value, np.uint8))
        return encoded

    def _encode_inputs(self) -> StoredInputs:
        prompts, clean_plates = self.inputs.prompts, sorted(self.inputs.clean_plates.items())
        shapes = [encode_stroke(stroke) for stroke in prompts.strokes] + [
            {"object": b.object, "frame": b.frame, "x": b.x, "y": b.y}
            | {"width": b.width, "height": b.height}
            for b in prompts.boxes
        ]
        keys = [(k.object, k.frame, self._hash_frame(k.matte, k.frame)) for k in prompts.keys]
        return StoredInputs(
            prompts_hash=hash_json([shapes, keys]) if shapes or keys else None,
            clean_plate_hashes=[(frame, self._hash_frame(c, frame)) for frame, c in clean_plates],
            matte_names=sorted(self.inputs.mattes),
        )

    def _verify_pixels(self, solve: Solve, stored: StoredProvenance) -> None:
        """Compare frame hashes, except where a file's signature and layer are the stored ones."""
        signatures, layer = self.inputs.file_signatures, self.inputs.layer
        # Files that were copied or touched, and found equal, are not read again by each chunk.
        marker = solve.store.directory / f"checked-{hash_json([solve.solve_id, signatures, layer])}"
        if signatures and marker.exists():
            return
        stored_layer = stored.controls.get("layer", "")
        trusted = stored.file_signatures if layer == stored_layer else {}
        clips = {"plate": self.shot.plate, **self.inputs.mattes}
        expected_hashes = stored.matte_hashes | {"plate": solve.frame_hashes["plate"]}
        changed = [
            (name, index)
            for name in clips
            for index in range(len(solve.frames))
            if not (name in trusted and name in signatures)
            or trusted[name][index] != signatures[name][index]
        ]

        def compare_frame(item: tuple[str, int]) -> None:
            name, frame = item[0], solve.frames[item[1]]
            if self._hash_frame(clips[name], frame) == expected_hashes[name][item[1]]:
                return
            if name == "plate" and signatures and layer != stored_layer:
                suggested_fix = (
                    f"give --layer {stored_layer}" if stored_layer else "leave --layer out"
                )
                raise _build_stale_error(solve, "another layer", suggested_fix)
            raise _build_stale_error(solve, f"another {name} on frame {frame}", "restore it")

        self._silent_context.run_parallel("", compare_frame, changed)
        if signatures and changed:
            with suppress(OSError):
                marker.touch()


def _encode_value(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


def _build_stale_error(solve: Solve, source: str, suggested_fix: str) -> CleanplateError:
    return CleanplateError(
        f"the solve in {solve.store.directory} was made from {source}: "
        f"{suggested_fix}, or delete that directory to solve again"
    )
