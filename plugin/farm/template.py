"""Turn job files into an Open Job Description template. The farm's own scheduler does the rest."""

import json
import math
import re
import shutil
import sysconfig
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched, count
from pathlib import Path
from typing import Any

from cleanplate.engine.storage.files import write_atomically
from cleanplate.engine.storage.hashing import hash_json
from cleanplate.errors import CleanplateError
from cleanplate.plugin.batch.graph import Graph
from cleanplate.plugin.batch.job_spec import JobSpec, read_job_file
from cleanplate.plugin.batch.output_writer import OutputWriter
from cleanplate.plugin.batch.paths import (
    FileIdentity,
    get_file_identity,
    refuse_existing,
    refuse_input_overwrite,
)
from cleanplate.plugin.media.names import format_frame_list
from cleanplate.plugin.nodes.builder import create_context
from cleanplate.plugin.report_paths import check_report_paths, list_report_paths

CHUNK_PIXEL_COUNT = 200_000_000  # 24 UHD or 96 HD frames: starting a process is then a small part
PREPARED_FRAME_COUNT = 128  # in each task of a long removal's solve
MAX_CHUNK_COUNT = 1024  # Open Job Description's limit on a list of values
CANCEL_GRACE_SECONDS = 30
MAX_NAME_LENGTH = 40


@dataclass(frozen=True)
class FarmSettings:
    """The options of `cleanplate farm`."""

    chunk_frame_count: int = 0  # 0 derives it from the frame size
    program: str = ""  # the `cleanplate` command on the farm; by default this install's
    report_directory: Path | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class _FarmShot:
    job_spec: JobSpec
    chunks: list[str]  # a frame list for each render task
    is_movie: bool
    parts: list[str]  # a frame list for each task that prepares the solve; none for a short shot


def write_template(job_paths: Sequence[Path], path: Path, settings: FarmSettings) -> list[str]:
    """Write the template at `path` and its work directory. Return a line for each job left out."""
    if path.suffix.lower() != ".json":
        raise CleanplateError(f"a template cannot be {path}: give it a .json name of its own")
    if settings.chunk_frame_count < 0:
        raise CleanplateError(
            f"chunk cannot be {settings.chunk_frame_count}: give a number of frames"
        )
    refuse_existing(path, settings.overwrite)
    plan, errors = _FarmPlan(path.absolute(), settings), []
    for job_path in job_paths:
        try:
            plan.add_job(job_path)
        except CleanplateError as error:
            errors.append(str(error) if str(job_path) in str(error) else f"{job_path}: {error}")
    if not plan.shots:
        raise CleanplateError(errors[0])
    copies = {plan.work_directory / f"{name}.json": shot for name, shot in plan.shots.items()}
    refuse_input_overwrite([path, *copies], [*job_paths, *plan.input_paths])
    with write_atomically(path, replace=settings.overwrite) as partial_path:
        partial_path.write_text(json.dumps(plan.build_template(), indent=1), encoding="utf-8")
        for copy_path, shot in copies.items():
            shot.job_spec.write_file(copy_path, overwrite=True)
    return errors


class _FarmPlan:
    """The shots of one template, of which none writes a file that another reads or writes."""

    def __init__(self, template_path: Path, settings: FarmSettings) -> None:
        self._name, self._settings = _sanitise_name(template_path.stem), settings
        self.work_directory = template_path.with_suffix(".farm")
        index_directory = settings.report_directory or self.work_directory
        self._index_path = index_directory.absolute() / "index.html"
        self.shots: dict[str, _FarmShot] = {}
        self.input_paths: list[Path] = []  # of the jobs that were left out too
        # The job file or template that uses each file.
        self._writers = {get_file_identity(self._index_path): template_path}
        self._readers: dict[FileIdentity, Path] = {}

    def add_job(self, job_path: Path) -> None:
        """Check a job as far as its files' headers show, and add it under a distinct name."""
        settings, job_spec = self._settings, read_job_file(job_path)
        self.input_paths += job_spec.list_input_paths()
        names = (_sanitise_name(job_path.stem) + f"-{n}" * (n > 1) for n in count(1))
        name = next(name for name in names if name.lower() not in map(str.lower, self.shots))
        if settings.report_directory and job_spec.command == "remove" and not job_spec.report:
            job_spec = replace(job_spec, report=settings.report_directory.absolute() / name)
        context = create_context(job_spec.resolve_values())
        if not job_spec.solve_directory:
            # Named by its inputs, so that an edited job solves again and the same one resumes.
            graph = Graph(job_spec, context)
            signatures = {
                "frames": graph.node.inputs.file_signatures,
                "all": graph.input_signatures,
            }
            input_hash = hash_json([job_spec.to_document(), signatures])[:8]
            solve = str(self.work_directory / f"{name}-{input_hash}.solve")
            job_spec = replace(job_spec, controls=job_spec.controls | {"solve": solve})
        graph = Graph(job_spec, context)
        if not graph.node.find_saved_solve():
            graph.node.check_inputs()
        writer = OutputWriter(graph, settings.overwrite, check_range=False)
        writer.list_pending_frames(writer.frames)
        if job_spec.report:
            check_report_paths(graph, job_spec.report, settings.overwrite)
        self._claim_files(job_path, graph, writer)

        canvas, frames = graph.shot.canvas, writer.frames
        size = settings.chunk_frame_count
        size = size or math.ceil(CHUNK_PIXEL_COUNT / (canvas.width * canvas.height))
        parts = _split_frames(graph.shot.frames, PREPARED_FRAME_COUNT)
        if job_spec.command != "remove" or len(parts) == 1 or graph.node.find_saved_solve():
            parts = []
        self.shots[name] = _FarmShot(job_spec, _split_frames(frames, size), writer.is_movie, parts)

    def build_template(self) -> dict[str, Any]:
        """Return the template's JSON object. Paths are parameters, which a farm never expands."""
        program = shutil.which("cleanplate", path=sysconfig.get_path("scripts")) or "cleanplate"
        chains = [self._build_shot_steps(name, shot) for name, shot in self.shots.items()]
        job_files = [f"{{{{Param.Work}}}}/{name}.json" for name in self.shots]
        arguments = ["index", *job_files, "--output={{Param.Index}}"]
        closing_step = _build_step("index", arguments, [chain[-1] for chain in chains])
        return {
            "specificationVersion": "jobtemplate-2023-09",
            "name": self._name,
            "parameterDefinitions": [
                {"name": "Program", "type": "STRING", "default": self._settings.program or program},
                {"name": "Work", "type": "PATH", "objectType": "DIRECTORY", "dataFlow": "INOUT"}
                | {"default": self.work_directory.name},
                {"name": "Index", "type": "STRING", "default": str(self._index_path)},
                {"name": "Threads", "type": "INT", "default": 0, "minValue": 0},
                {"name": "OnError", "type": "STRING", "allowedValues": ["fail", "defer"]}
                | {"default": "defer" if len(self.shots) > 1 else "fail"},
            ],
            "steps": [*(step for chain in chains for step in chain), closing_step],
        }

    def _claim_files(self, job_path: Path, graph: Graph, writer: OutputWriter) -> None:
        job_spec, trained_file = graph.job_spec, graph.values.get("trained")
        output_paths = {*writer.paths.values(), Path(graph.values["solve"])}
        if job_spec.report:
            output_paths.update(list_report_paths(job_spec.report, writer.frames))
        if trained_file and not Path(trained_file).exists():
            output_paths.add(Path(trained_file))
        outputs = {get_file_identity(path): path for path in sorted(output_paths)}
        inputs = {get_file_identity(path): path for path in graph.list_input_paths()}
        for identity, path in (outputs | inputs).items():
            if identity in self._writers:
                raise CleanplateError(f"{self._writers[identity]} writes {path}: name another")
            if identity in outputs and identity in self._readers:
                raise CleanplateError(f"{self._readers[identity]} reads {path}: name another")
        self._writers |= dict.fromkeys(outputs, job_path)
        self._readers |= dict.fromkeys(inputs, job_path)

    def _build_shot_steps(self, name: str, shot: _FarmShot) -> list[dict[str, Any]]:
        # The name of each step in the template, its --step, and the frames of its tasks.
        plan = [("prepare", "prepare", []), ("parts", "prepare", shot.parts)] if shot.parts else []
        plan += [("solve", "solve", []), ("render", "render", shot.chunks)]
        plan += [("encode", "encode", [])] if shot.is_movie else []
        plan += [("report", "report", [])] if shot.job_spec.report else []
        steps: list[dict[str, Any]] = []
        for label, step_name, frame_lists in plan:
            arguments = ["run", f"{{{{Param.Work}}}}/{name}.json", f"--step={step_name}"]
            arguments += ["--frames={{Task.Param.Frames}}"] * bool(frame_lists)
            arguments += "--progress=openjd", "--threads={{Param.Threads}}"
            arguments += "--on-error={{Param.OnError}}", *["--overwrite"] * self._settings.overwrite
            steps.append(_build_step(f"{name} {label}", arguments, steps[-1:]))
            if frame_lists:
                # Text in Cleanplate's own syntax, which no scheduler parses as a range of its own.
                parameter = {"name": "Frames", "type": "STRING", "range": frame_lists}
                steps[-1]["parameterSpace"] = {"taskParameterDefinitions": [parameter]}
        return steps


def _split_frames(frames: Sequence[int], size: int) -> list[str]:
    """Return at most MAX_CHUNK_COUNT frame lists, each of at least `size` frames but the last."""
    size = max(size, math.ceil(len(frames) / MAX_CHUNK_COUNT))
    return [format_frame_list(chunk) for chunk in batched(frames, size)]


def _build_step(name: str, arguments: list[str], previous: list[dict[str, Any]]) -> dict[str, Any]:
    cancelation = {"mode": "NOTIFY_THEN_TERMINATE", "notifyPeriodInSeconds": CANCEL_GRACE_SECONDS}
    action = {"command": "{{Param.Program}}", "args": arguments, "cancelation": cancelation}
    step = {"name": name, "script": {"actions": {"onRun": action}}}
    dependencies = [{"dependsOn": other["name"]} for other in previous]
    return step | ({"dependencies": dependencies} if dependencies else {})


def _sanitise_name(text: str) -> str:
    """Return `text` without any character that a shell, template or file system interprets."""
    unaccented = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^\w.-]+", "_", unaccented).strip("_.-")[:MAX_NAME_LENGTH] or "shot"
