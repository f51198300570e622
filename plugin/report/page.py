"""Write a shot's report directory: its page, its summary and its previews."""

from contextlib import suppress
from importlib import resources
from pathlib import Path

from cleanplate.engine.review.findings import CHECK_RANGES, Check
from cleanplate.engine.storage.files import write_atomically
from cleanplate.engine.storage.hashing import hash_json
from cleanplate.errors import CleanplateError
from cleanplate.plugin.batch.graph import Graph
from cleanplate.plugin.batch.paths import get_file_signature
from cleanplate.plugin.report import measures
from cleanplate.plugin.report.inspector import FrameInspector
from cleanplate.plugin.report.summary import (
    FORMAT_VERSION,
    SUMMARY_FILE_NAME,
    ShotSummary,
    encode_json,
    read_summary,
)

MEASURES_VERSION = 3  # increment when a measure changes, so that existing reports are rewritten
PAGE_FILE_NAME = "index.html"
PREVIEW_DIRECTORY_NAME = "cleanplate-frames"
GENERATOR_TAG = b'<meta name="generator" content="Cleanplate">'


def check_report_directory(graph: Graph, directory: Path, overwrite: bool) -> None:
    """Raise CleanplateError, before any work, if the report cannot be written in `directory`."""
    if not graph.outputs_plate:
        raise CleanplateError("a report measures the result view: leave out --view or --report")
    if directory.exists() and not directory.is_dir():
        raise CleanplateError(f"the report {directory} is a file: name a directory")
    has_previews = (directory / PREVIEW_DIRECTORY_NAME).exists()
    has_foreign_summary = (directory / SUMMARY_FILE_NAME).exists() and not has_previews
    if not overwrite and (has_foreign_summary or is_foreign_page(directory / PAGE_FILE_NAME)):
        raise CleanplateError(
            f"{directory} holds another report: give --overwrite, or name another"
        )


def is_foreign_page(path: Path) -> bool:
    """Return whether `path` exists and Cleanplate did not write it."""
    return path.exists() and GENERATOR_TAG not in path.read_bytes()


def write_report(graph: Graph, output_paths: dict[int, Path], directory: Path) -> ShotSummary:
    """Report on the files `output_paths` (by frame), and return the summary.

    A report of the same job, inputs and output files is reused.
    """
    for path in output_paths.values():
        if not path.exists():
            raise CleanplateError(f"{path} is not written yet: render before the report")
    job_spec, page_path = graph.job_spec, directory / PAGE_FILE_NAME
    signatures = graph.input_signatures, list(map(get_file_signature, output_paths.values()))
    input_hash = hash_json([MEASURES_VERSION, job_spec.to_document(), signatures])
    with suppress(OSError, ValueError):
        if (summary := read_summary(directory)).input_hash == input_hash and page_path.exists():
            return summary
    findings = graph.node.review_frames(list(output_paths))
    inspector = FrameInspector(graph, output_paths, directory / PREVIEW_DIRECTORY_NAME)
    measured = graph.context.map_parallel(
        "Measuring", lambda frame: inspector.inspect_frame(frame, findings[frame]), list(findings)
    )
    frames, limits = list(map(measures.add_review_reasons, measured)), measures.PARAMETERS
    summary = ShotSummary(
        format_version=FORMAT_VERSION,
        input_hash=input_hash,
        output_name=job_spec.output.name,
        plate_path=str(job_spec.plate),
        output_path=str(job_spec.output),
        uncertainty=measures.compute_shot_uncertainty(frames),
        changed_outside_count=sum(frame.changed_outside_count for frame in frames),
        frame_to_paint=graph.remove_node.find_paint_frame(),
        review_limits=(CHECK_RANGES[Check.INPAINTED][1], limits.seam_limit, limits.grain_limit),
        frames=frames,
        check_limits={str(check): limit for check, (_, limit) in CHECK_RANGES.items()},
        display_size=graph.shot.display[2:],
        pixel_aspect=graph.shot.pixel_aspect,
    )
    write_page(page_path, "shot.html", summary)
    with write_atomically(directory / SUMMARY_FILE_NAME) as partial_path:
        partial_path.write_text(encode_json(summary), encoding="utf-8")
    return summary


def write_page(path: Path, template_name: str, data: object) -> None:
    """Write a template with the style sheet inlined, and `data` as JSON that holds no markup."""
    package = resources.files(__package__)
    html = (package / template_name).read_text("utf-8")
    html = html.replace("/* style */", (package / "style.css").read_text("utf-8"))
    html = html.replace('"data"/**/', encode_json(data).replace("<", "\\u003c"))
    with write_atomically(path) as partial_path:
        partial_path.write_text(html, encoding="utf-8")
