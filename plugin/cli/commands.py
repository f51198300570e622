"""The handler of each command. Each imports only what it needs, and may return an exit status."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cleanplate.errors import CleanplateError
from cleanplate.plugin.cli.console import Console
from cleanplate.plugin.controls import ControlValues, resolve_controls, resolve_path
from cleanplate.plugin.progress import ProgressEstimator

if TYPE_CHECKING:
    from cleanplate.engine.execution import ExecutionContext
    from cleanplate.plugin.batch.job_spec import JobSpec

Options = dict[str, Any]  # what parse_arguments returns


def _parse_job(options: Options) -> "JobSpec":
    from cleanplate.plugin import strokes
    from cleanplate.plugin.batch.job_spec import parse_job_spec

    strokes_paths = tuple(
        resolve_path(path, Path.cwd()) for path in options["strokes"] or () if path
    )
    drawing = strokes.read_strokes_files(strokes_paths) if strokes_paths else None
    job_spec = parse_job_spec(options | {"strokes": drawing}, Path.cwd())
    return replace(job_spec, source_paths=strokes_paths)


def _run_node(options: Options, console: Console) -> None:
    job_path, overwrite = options.pop("save_job"), options.pop("overwrite")
    job_spec = _parse_job(options)
    if job_path is None:
        from cleanplate.plugin.runner import run_job

        console.estimator = _create_estimator(job_spec)
        run_job(job_spec, _create_context(job_spec.resolve_values(), console), overwrite=overwrite)
        return
    if job_path.suffix.lower() != ".json":
        raise CleanplateError(f"a job file cannot be {job_path}: give it a .json name of its own")
    job_spec.write_file(job_path, overwrite)
    for message in *job_spec.describe_ineffective_controls(), f"Wrote {job_path}":
        console.print_message(message)


def _write_paint_frame(options: Options, console: Console) -> None:
    from cleanplate.plugin.batch.paint import write_paint_frame

    frame, overwrite = options.pop("frame"), options.pop("overwrite")
    job_spec = _parse_job(options | {"command": "remove"})
    console.estimator = _create_estimator(job_spec)
    context = _create_context(job_spec.resolve_values(), console)
    context = replace(context, report_advice=lambda text: None)  # which is to run this command
    frame, path, mask_path = write_paint_frame(job_spec, frame, context, overwrite)
    console.print_message(f"Wrote {path}, and its missing area to {mask_path}")
    console.print_message(f"Paint it, then give `cleanplate remove` --clean {frame}={path}")


def _run_job_file(options: Options, console: Console) -> None:
    from cleanplate.plugin.batch.job_spec import parse_controls, parse_output_frames, read_job_file
    from cleanplate.plugin.farm.steps import run_step

    job_spec = read_job_file(options["job"])
    overrides = parse_controls(job_spec.command, options["controls"], Path.cwd())
    overrides = {name: value for name, value in overrides.items() if value}  # not --threads 0
    job_spec = replace(job_spec, controls=job_spec.controls | overrides)
    context = _create_context(job_spec.resolve_values(), console)
    frame_text = options["frames"] or (options["openjd_frames"] or "").replace(":", "x")
    step, chunk = options["step"] or "", parse_output_frames(frame_text)
    console.estimator = _create_estimator(job_spec, step, bool(chunk))
    defer_errors = options["on_error"] == "defer"
    if failure := run_step(job_spec, context, step, chunk, options["overwrite"], defer_errors):
        console.print_message(f"FAILED, and going on with the other shots: {failure}")


def _write_farm_template(options: Options, console: Console) -> int:
    from cleanplate.plugin.farm.template import FarmSettings, write_template

    settings = FarmSettings(
        options["chunk"], options["program"], options["report"], options["overwrite"]
    )
    errors = write_template(options["jobs"], options["output"], settings)
    return _report_written(options["output"], [f"left out {error}" for error in errors], console)


def _write_index(options: Options, console: Console) -> int:
    from cleanplate.plugin.batch.paths import refuse_input_overwrite
    from cleanplate.plugin.report import ranking

    shots, path = options["shots"], options["output"]
    refuse_input_overwrite([path], [*shots, *(shot / "index.html" for shot in shots)])
    return _report_written(path, ranking.write_index(shots, path, options["overwrite"]), console)


def _run_demo(options: Options, console: Console) -> None:
    from cleanplate.plugin.cli import demo

    console.estimator = ProgressEstimator(["segment", "remove", "output", "report"])
    demo.run_demo(options["output"], _create_context(resolve_controls("remove", {}), console))


def _run_doctor(options: Options, console: Console) -> int:
    from cleanplate.plugin.cli import doctor

    return 0 if doctor.check_install(options["device"], console.print_message) else 1


def _run_setup(options: Options, console: Console) -> None:
    from cleanplate.plugin.cli import doctor

    doctor.prepare_install(options["weights"], console.print_message)


def _manage_cache(options: Options, console: Console) -> None:
    from cleanplate.engine.storage.cache import Cache

    cache = Cache()
    if options["action"] == "clear":
        cache.clear_entries()
    size_gb, limit_gb = sum(e.size for e in cache.list_entries()) / 1e9, cache.limit_bytes / 1e9
    console.print_message(f"{cache.directory}: {size_gb:.2f} GB of {limit_gb:g} GB")


def _install_ofx(options: Options, console: Console) -> None:
    from cleanplate.plugin.ofx import bundle

    print(bundle.get_install_advice(bundle.install_bundle(options["directory"])))


COMMANDS: dict[str, Callable[[Options, Console], int | None]] = {
    "remove": _run_node,
    "segment": _run_node,
    "paint": _write_paint_frame,
    "run": _run_job_file,
    "farm": _write_farm_template,
    "index": _write_index,
    "demo": _run_demo,
    "doctor": _run_doctor,
    "setup": _run_setup,
    "cache": _manage_cache,
    "install-ofx": _install_ofx,
}


def _report_written(path: Path, errors: list[str], console: Console) -> int:
    console.print_message(f"Wrote {path}")
    for error in errors:
        console.print_error(error)
    return 1 if errors else 0


def _create_estimator(
    job_spec: "JobSpec", step: str = "", is_chunk: bool = False
) -> ProgressEstimator:
    """Return the estimator for the parts of a job that `step` runs; all of them if it is empty."""
    is_removal, solves = job_spec.command == "remove", step in ("", "prepare", "solve")
    has_report = bool(job_spec.report) and step in ("", "report") and not is_chunk
    parts = {
        "segment": solves and (job_spec.has_prompts or not is_removal),
        "remove": solves and is_removal,
        "review": solves and is_removal and not has_report and step != "prepare",
        "output": step in ("", "render", "encode"),
        "report": has_report,
    }
    return ProgressEstimator(part for part, is_run in parts.items() if is_run)


def _create_context(values: ControlValues, console: Console) -> "ExecutionContext":
    import cv2

    from cleanplate.plugin.nodes.builder import create_context

    context = create_context(values)
    cv2.setNumThreads(context.threads)
    return replace(
        context,
        report_progress=console.report_progress,
        report_message=console.print_message,
        report_advice=console.print_message,
        report_status=console.print_message,
        is_cancelled=lambda: bool(console.stop_signal),
    )
