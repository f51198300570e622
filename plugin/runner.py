"""Run a job, whole or one step of it."""

from collections.abc import Sequence
from pathlib import Path

from cleanplate.engine.execution import ExecutionContext
from cleanplate.errors import CleanplateError
from cleanplate.plugin.batch.graph import Graph
from cleanplate.plugin.batch.job_spec import JobSpec
from cleanplate.plugin.batch.output_writer import OutputWriter
from cleanplate.plugin.batch.paths import refuse_unwritable
from cleanplate.plugin.nodes.doubts import describe_doubts


def run_job(
    job_spec: JobSpec,
    context: ExecutionContext,
    step: str = "",
    chunk: Sequence[int] | None = None,
    overwrite: bool = False,
) -> None:
    """Run every step, or only `step`: prepare, solve, render, encode or report.

    `chunk` limits the frames that are prepared or rendered. `overwrite` allows replacing other
    output.
    """
    run_graph(Graph(job_spec, context), step, chunk, overwrite)


def run_graph(graph: Graph, step: str, chunk: Sequence[int] | None, overwrite: bool) -> None:
    """Do as `run_job` for a job whose files are already open."""
    job_spec, context, may_solve = graph.job_spec, graph.context, step in ("", "solve")
    if step == "prepare":
        _prepare_solve(graph, chunk or ())
        return
    writer = OutputWriter(graph, overwrite, check_range=may_solve)
    _check_step(graph, writer, step, chunk)
    frames = [] if step == "report" else chunk or writer.frames
    writer.list_pending_frames(frames)  # refuses a file in the way before any work
    report_directory = job_spec.report if step != "render" and not chunk else None
    if report_directory:
        # A render chunk need not load these.
        from cleanplate.plugin.report.page import PAGE_FILE_NAME, write_report
        from cleanplate.plugin.report_paths import check_report_paths

        check_report_paths(graph, report_directory, overwrite)
    for message in _list_notes(graph) + writer.notes if may_solve else ():
        context.report_message(message)
    try:
        _load_or_compute_solve(graph, may_solve, frames)
        if may_solve:  # a render chunk reads only its own frames
            writer.check_alpha()
        names_doubts = may_solve and bool(step or not report_directory)  # or the report does
        doubts = graph.node.find_doubts(sorted(set(frames))) if names_doubts else None
        frames = writer.list_pending_frames(frames)  # another job may have written some meanwhile
        if step == "render" and writer.is_movie:
            writer.stage_frames(frames)
        elif step in ("", "render", "encode"):
            writer.write_frames(frames)
            summary = f"Wrote {len(frames)} frame{'s' * (len(frames) > 1)} to"
            summary = summary if frames else "Nothing is left to write to"
            context.report_status(f"{summary} {job_spec.output}")
        if report_directory and step in ("", "report"):
            check_report_paths(graph, report_directory, overwrite)
            report = write_report(graph, writer.paths, report_directory)
            context.report_status(f"Report: {report_directory / PAGE_FILE_NAME}")
            reasons = {frame.frame: frame.review_reasons for frame in report.frames}
            context.report_status(describe_doubts(reasons))
        elif names_doubts:
            context.report_status(describe_doubts(doubts))
        if not job_spec.solve_directory:
            writer.journal.delete_entries(set(writer.paths.values()))
    finally:
        context.cache.evict_entries(finished=True)


def _prepare_solve(graph: Graph, frames: Sequence[int]) -> None:
    directory = _require_solve_directory(graph)
    if outside := set(frames) - set(graph.shot.frames):
        raise CleanplateError(f"frame {min(outside)} is not in the shot: leave it out")
    if not graph.node.find_saved_solve():
        refuse_unwritable(directory)
    graph.node.prepare_solve(frozenset(frames))


def _require_solve_directory(graph: Graph) -> Path:
    if directory := graph.job_spec.solve_directory:
        return directory
    raise CleanplateError("steps share their work through a saved solve: give --solve DIRECTORY")


def _check_step(graph: Graph, writer: OutputWriter, step: str, chunk: Sequence[int] | None) -> None:
    if step:
        _require_solve_directory(graph)
    if chunk and step != "render" and (writer.is_movie or step == "report"):
        output = "a report" if step == "report" else "a movie"
        raise CleanplateError(f"{output} is written whole: give --frames only with --step render")
    if chunk and (outside := set(chunk) - set(writer.frames)):
        raise CleanplateError(f"frame {min(outside)} is not one that this job writes: leave it out")
    if chunk and step == "solve":
        graph.context.report_message("--frames has no effect on a solve: use range to limit it")
    if chunk and not step and graph.job_spec.report:
        graph.context.report_message("--frames skips the report: write it with --step report")
    if step == "report" and not graph.job_spec.report:
        graph.context.report_message('The job has no "report" field, so no report is written')


def _list_notes(graph: Graph) -> list[str]:
    """Return what the user should know before the solve."""
    notes, source = graph.job_spec.describe_ineffective_controls(), graph.plate.source
    if graph.outputs_plate and source.has_other_channels:
        channels = ", ".join(source.channels)
        notes.append(f"Patching {channels}; other layers and views stay as they are (see --layer)")
    return notes


def _load_or_compute_solve(graph: Graph, may_solve: bool, frames: Sequence[int]) -> None:
    directory, is_saved = graph.job_spec.solve_directory, bool(graph.node.find_saved_solve())
    if not (may_solve or is_saved):
        raise CleanplateError(f"there is no solve in {directory}: run the solve step first")
    if directory and not is_saved:
        refuse_unwritable(directory)
    graph.plate.match_solve(graph.node.get_solve(frames))
    if is_saved:
        graph.context.report_status(f"Rendering on the processor, from the solve in {directory}")
