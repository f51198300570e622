"""A job: one shot's paths, prompts and controls, as a command line or a job file gives them."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from cleanplate.engine.segment.prompts import Prompts
from cleanplate.engine.storage.files import write_atomically
from cleanplate.engine.storage.solve import MANIFEST_NAME
from cleanplate.errors import CleanplateError, explain_os_error
from cleanplate.plugin import schema, strokes
from cleanplate.plugin.batch.paths import refuse_existing, refuse_input_overwrite
from cleanplate.plugin.controls import (
    ControlValues,
    describe_ineffective_controls,
    get_job_controls,
    list_controls,
    resolve_path,
)
from cleanplate.plugin.frame_lists import parse_frame_list
from cleanplate.plugin.nodes.inputs import MATTE_NAMES as MATTE_NAMES
from cleanplate.plugin.strokes import Drawing

FORMAT_VERSION = 1
FAILURE_FILE_NAME = "failed.txt"  # in the solve directory: the error that a farm step deferred
# The syntax of what follows FRAME= in each kind of FrameArgument.
VALUE_SYNTAX = {"clean": "FILE", "key": "MASK", "box": "X,Y,W,H", "point": "X,Y"}

_PathText = Annotated[str, Meta(pattern="^[^\0]*$", description="give a path, in quotes")]
_Name = Annotated[str | float, Meta(description="give a name, in quotes")]
_FrameArguments = Annotated[
    str | tuple[str, ...], Meta(description='give a list of "FRAME=VALUE", each in quotes')
]


class StoredJob(msgspec.Struct, forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    """The schema of a job file. Its field names are stored keys, and the options' names."""

    version: int | None = None
    command: Annotated[Literal["remove", "segment"], Meta(description="use remove or segment")]
    plate: _PathText
    output: _PathText
    matte: _PathText = ""
    keep: _PathText = ""
    avoid: _PathText = ""
    shade: _PathText = ""
    report: _PathText = ""
    clean: _FrameArguments = ()
    key: _FrameArguments = ()
    box: _FrameArguments = ()
    point: _FrameArguments = ()
    strokes: Annotated[
        _PathText | dict[str, Any] | list[Any] | None, Meta(description="give a path or strokes")
    ] = None
    frames: Any = None  # what parse_frame_list takes
    layer: _Name = ""
    depth: _Name = ""
    codec: _Name = ""
    controls: Annotated[
        dict[str, Any], Meta(description='give names and values, such as {"grow": 2}')
    ] = {}


class FrameArgument(NamedTuple):
    """A file or some numbers at a frame, written [OBJECT:]FRAME=VALUE."""

    object_name: str
    frame: int
    value: str

    def __str__(self) -> str:
        return f"{self.object_name}{':' * bool(self.object_name)}{self.frame}={self.value}"

    @property
    def numbers(self) -> list[float]:
        """The value of a box or a point, in pixels."""
        return [float(number) for number in self.value.split(",")]


@dataclass(frozen=True)
class JobSpec:
    """A validated job, with absolute paths."""

    command: Literal["remove", "segment"]
    plate: Path
    output: Path
    output_is_directory: bool  # `output` was given with a trailing separator
    mattes: Mapping[str, Path]  # by a name in MATTE_NAMES
    report: Path | None
    clean_plates: tuple[FrameArgument, ...]
    keys: tuple[FrameArgument, ...]
    boxes: tuple[FrameArgument, ...]
    points: tuple[FrameArgument, ...]
    drawing: Drawing | None
    frames: tuple[int, ...] | None  # those to write; None is all
    layer: str
    depth: str
    codec: str
    controls: ControlValues  # only those that the user set
    # The job file and strokes files that this was read from.
    source_paths: tuple[Path, ...] = field(default=(), compare=False)

    @property
    def has_prompts(self) -> bool:
        """Whether the job tracks its object, from prompts or a trained model."""
        has_strokes = self.drawing and Prompts(self.drawing.strokes).items
        return any([has_strokes, self.keys, self.boxes, self.points, self.controls.get("trained")])

    @property
    def solve_directory(self) -> Path | None:
        return Path(self.controls["solve"]) if self.controls.get("solve") else None

    def resolve_values(self) -> ControlValues:
        """Return every control's value. A removal without a matte also has Segment's."""
        own_names = {control.name for control in list_controls(self.command)}
        return {
            name: self.controls[name] if name in self.controls else control.parse_value(None)
            for name, control in get_job_controls(self.command).items()
            if name in own_names or "matte" not in self.mattes
        }

    def list_input_paths(self) -> list[Path]:
        """Return every path that the job names for reading. A sequence gives only its name."""
        controls = get_job_controls(self.command)
        models = [
            value for name, value in self.controls.items() if controls[name].names_file(value)
        ]
        images = [argument.value for argument in (*self.clean_plates, *self.keys)]
        manifests = [self.solve_directory / MANIFEST_NAME] if self.solve_directory else []
        paths = [self.plate, *self.mattes.values(), *self.source_paths, *manifests]
        return [*paths, *map(Path, models + images)]

    def describe_ineffective_controls(self) -> list[str]:
        """Return a line for each control that is set but has no effect on this job."""
        values, controls = self.resolve_values(), get_job_controls(self.command)
        return describe_ineffective_controls(self.command, values) + [
            f"{name} has no effect with --matte, only with prompts: leave it out"
            for name, value in self.controls.items()
            if name not in values and value != controls[name].default
            if not (name == "colorspace" and self.report)  # a report displays the plate with it
        ]

    def to_document(self) -> dict[str, Any]:
        """Return the JSON object of a job file. Journals and reports hold a hash of it."""
        mattes = {name: str(path) for name, path in self.mattes.items()}
        stored = StoredJob(
            version=FORMAT_VERSION,
            command=self.command,
            plate=str(self.plate),
            output=str(self.output) + os.sep * self.output_is_directory,
            report=str(self.report or ""),
            clean=tuple(map(str, self.clean_plates)),
            key=tuple(map(str, self.keys)),
            box=tuple(map(str, self.boxes)),
            point=tuple(map(str, self.points)),
            strokes=self.drawing.to_document() if self.drawing else None,
            frames=self.frames,
            layer=self.layer,
            depth=self.depth,
            codec=self.codec,
            controls=self.controls,
            **mattes,
        )
        return {name: value for name, value in msgspec.structs.asdict(stored).items() if value}

    def write_file(self, path: Path, overwrite: bool) -> None:
        """Write the job file, never over one of the job's inputs."""
        refuse_input_overwrite([path], self.list_input_paths())
        refuse_existing(path, overwrite)
        with write_atomically(path, replace=overwrite) as partial_path:
            partial_path.write_text(json.dumps(self.to_document(), indent=1) + "\n", "utf-8")


def read_job_file(path: Path) -> JobSpec:
    """Return the job in a file. Relative paths in it count from the file's directory."""
    try:
        job_spec = parse_job_spec(schema.decode_json(path.read_bytes()), path.absolute().parent)
    except OSError as error:
        raise CleanplateError(f"cannot read the job {path}: {explain_os_error(error)}") from None
    except CleanplateError as error:
        raise CleanplateError(f"{path}: {error}") from None
    return replace(job_spec, source_paths=(path.absolute(), *job_spec.source_paths))


def parse_job_spec(document: object, base_directory: Path) -> JobSpec:
    """Return the job for a job file's JSON object, in which paths and a Drawing may be objects.

    Relative paths count from `base_directory`.
    """
    if isinstance(document, Mapping):
        document = {name: _convert_to_json(v) for name, v in document.items() if v != ""}
    schema.check_version(document, FORMAT_VERSION)
    stored = schema.convert_object(document, StoredJob)

    to_path = partial(resolve_path, base_directory=base_directory)
    strokes_paths = (to_path(stored.strokes),) if isinstance(stored.strokes, str) else ()
    drawing = strokes.read_strokes_file(*strokes_paths) if strokes_paths else None
    if isinstance(stored.strokes, dict | list):
        drawing = strokes.parse_strokes(stored.strokes)
    job_spec = JobSpec(
        command=stored.command,
        plate=to_path(stored.plate),
        output=to_path(stored.output),
        output_is_directory=stored.output.endswith(("/", os.sep)),
        mattes={name: to_path(text) for name in MATTE_NAMES if (text := getattr(stored, name))},
        report=to_path(stored.report) if stored.report else None,
        clean_plates=_parse_frame_arguments("clean", stored.clean, base_directory),
        keys=_parse_frame_arguments("key", stored.key, base_directory),
        boxes=_parse_frame_arguments("box", stored.box, base_directory),
        points=_parse_frame_arguments("point", stored.point, base_directory),
        drawing=drawing,
        frames=parse_output_frames(stored.frames),
        layer=_format_name(stored.layer),
        depth=_format_name(stored.depth),
        codec=_format_name(stored.codec),
        controls=parse_controls(stored.command, stored.controls, base_directory),
        source_paths=strokes_paths,
    )
    _check_combination(job_spec)
    return job_spec


def parse_output_frames(value: object) -> tuple[int, ...] | None:
    """Return the frames that the `frames` option selects, or None for all if it is not given."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    if not (frames := parse_frame_list(value, "frames")):
        raise CleanplateError("frames names no frame to write: give some, such as 1001-1010")
    return frames


def parse_controls(
    command: str, explicit_controls: Mapping[str, Any], base_directory: Path
) -> ControlValues:
    """Return the parsed values of `explicit_controls`, with paths counted from `base_directory`."""
    controls, values = get_job_controls(command), {}
    for name, value in explicit_controls.items():
        if name not in controls:
            known_names = ", ".join(controls)
            raise CleanplateError(f"{command} has no control named {name!r}: use {known_names}")
        values[name] = controls[name].parse_value(value, base_directory)
    return values


def _convert_to_json(value: object) -> object:
    if isinstance(value, Drawing):
        return value.to_document()
    return str(value) if isinstance(value, Path) else value


def _format_name(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:g}"


def _parse_frame_arguments(
    option: str, texts: str | tuple[str, ...], base_directory: Path
) -> tuple[FrameArgument, ...]:
    texts = (texts,) if isinstance(texts, str) else texts
    return tuple(_parse_frame_argument(option, text, base_directory) for text in texts)


def _parse_frame_argument(option: str, text: str, base_directory: Path) -> FrameArgument:
    syntax = VALUE_SYNTAX[option]
    prefix, _, value = text.partition("=")
    name, _, frame = prefix.rpartition(":")
    try:
        argument = FrameArgument(
            name.strip() and strokes.parse_object_name(name), int(frame), value
        )
        if not value or "\0" in value or (name and option == "clean"):
            raise ValueError
        if option in ("clean", "key"):
            return argument._replace(value=str(resolve_path(value, base_directory)))
        numbers = argument.numbers
        is_in_range = all(abs(number) < strokes.MAX_COORDINATE_PIXELS for number in numbers)
        if len(numbers) != len(syntax.split(",")) or not is_in_range:
            raise ValueError
        if min(numbers[2:], default=1) <= 0:  # a box's width and height
            raise ValueError
    except ValueError:
        raise CleanplateError(f"{option} cannot be {text!r:.80}: write FRAME={syntax}") from None
    return argument


def _check_combination(job_spec: JobSpec) -> None:
    """Refuse fields that contradict each other, or of which one would be ignored."""
    controls, has_matte = job_spec.controls, "matte" in job_spec.mattes
    if job_spec.command == "segment":
        fields = {**job_spec.mattes, "clean": job_spec.clean_plates, "report": job_spec.report}
        for name in filter(fields.get, fields):
            raise CleanplateError(f"segment takes no {name}: leave it out, or use remove")
    if has_matte and job_spec.has_prompts:
        raise CleanplateError("both a matte and strokes say what to remove: give one of them")
    if has_matte and controls.get("objects"):
        raise CleanplateError("objects selects among strokes: for a matte's layer, use channel")
    channel = controls.get("channel", "").lower().removeprefix("rgba.")
    if job_spec.has_prompts and channel not in ("", "a", "alpha"):  # Segment's output is alpha
        raise CleanplateError("channel selects within a matte: for a tracked object, use objects")
    clean_files: dict[int, str] = {}
    for _, frame, file in job_spec.clean_plates:
        if clean_files.setdefault(frame, file) != file:
            raise CleanplateError(f"frame {frame} has two clean plates: give one for each frame")
    if not (has_matte or job_spec.has_prompts or job_spec.solve_directory):
        options = (
            "--matte, " * (job_spec.command == "remove") + "--strokes, --key, --box or --point"
        )
        raise CleanplateError(f"nothing says what to {job_spec.command}: give {options}")
