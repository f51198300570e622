"""Write the index page, which lists shots by decreasing uncertainty."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cleanplate.errors import CleanplateError
from cleanplate.plugin.batch import job_spec
from cleanplate.plugin.report import page
from cleanplate.plugin.report.summary import NewerReportError, read_summary


def write_index(shot_paths: Sequence[Path], path: Path, overwrite: bool) -> list[str]:
    """Write the index of `shot_paths`, which are report directories or job files, to `path`.

    Return one line for each shot that failed.
    """
    if path.suffix.lower() not in (".html", ".htm"):
        raise CleanplateError(f"the index cannot be {path}: end its name with .html")
    if not overwrite and page.is_foreign_page(path):
        raise CleanplateError(f"{path} already exists: give --overwrite, or name another")
    rows = [_build_row(shot_path, path.absolute().parent) for shot_path in shot_paths]
    rows.sort(key=lambda row: -math.inf if "failure" in row else -row.get("uncertainty", -1))
    page.write_page(path, "index.html", rows)
    return [f"{row['name']}: {row['failure']}" for row in rows if "failure" in row]


def _build_row(shot_path: Path, index_directory: Path) -> dict[str, Any]:
    """Return one shot's data for index.html. Its link is relative to `index_directory`."""
    name, directory = shot_path.absolute().name, shot_path
    if not shot_path.is_dir():
        name, spec = shot_path.stem, job_spec.read_job_file(shot_path)
        failure_path = Path(spec.controls.get("solve") or shot_path) / job_spec.FAILURE_FILE_NAME
        if failure_path.exists():
            return {"name": name, "failure": failure_path.read_text("utf-8", "replace")}
        if spec.report is None:
            return {"name": name}
        directory = spec.report
    try:
        summary = read_summary(directory)
    except NewerReportError as error:
        return {"name": name, "failure": str(error)}
    except (OSError, ValueError):
        return {
            "name": name,
            "failure": f"{directory} holds no complete report: run the shot again",
        }
    link = Path(os.path.relpath(directory / page.PAGE_FILE_NAME, index_directory)).as_posix()
    return {
        "name": name,
        "link": f"./{quote(os.fsencode(link))}",
        "uncertainty": summary.uncertainty,
        "frameCount": len(summary.frames),
        "reviewCount": sum(bool(frame.review_reasons) for frame in summary.frames),
        "reasons": sorted({reason for frame in summary.frames for reason in frame.review_reasons}),
        "changedOutsideCount": summary.changed_outside_count,
    }
