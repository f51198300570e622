"""Check that a job's report replaces neither one of its inputs nor another job's report."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cleanplate.errors import CleanplateError
from cleanplate.plugin.batch.graph import Graph
from cleanplate.plugin.batch.paths import (
    get_file_identity,
    refuse_input_overwrite,
    refuse_unwritable,
)
from cleanplate.plugin.media.names import Pattern
from cleanplate.plugin.report import page
from cleanplate.plugin.report.summary import SUMMARY_FILE_NAME, read_summary


def list_report_paths(directory: Path, frames: Sequence[int]) -> list[Path]:
    """Return the files that a report on `frames` writes in `directory`."""
    previews = [directory / page.PREVIEW_DIRECTORY_NAME / f"{frame}.jpg" for frame in frames]
    return [directory / page.PAGE_FILE_NAME, directory / SUMMARY_FILE_NAME, *previews]


def check_report_paths(graph: Graph, directory: Path, overwrite: bool) -> None:
    """Refuse a report that cannot be written, or would replace an input or another's report."""
    report_paths = list_report_paths(directory, graph.shot.frames)
    refuse_input_overwrite(report_paths, graph.list_input_paths())
    page.check_report_directory(graph, directory, overwrite)
    refuse_unwritable(directory)
    output = None if overwrite else _find_reported_output(directory)
    if output and get_file_identity(output) != get_file_identity(graph.job_spec.output):
        raise CleanplateError(
            f"{directory} holds the report on {output}: give --overwrite, or name another directory"
        )


def _find_reported_output(directory: Path) -> Path | None:
    """Return the output that the report in `directory` describes, if both still exist."""
    with suppress(OSError, ValueError):
        output = Path(read_summary(directory).output_path)
        pattern = Pattern.parse_pattern(output)
        if output.exists() or (pattern and pattern.find_files()):
            return output
    return None
