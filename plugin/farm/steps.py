"""Run one step of a job as a farm task: where its work is cached, and which errors are retried."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.storage.cache import Cache
from cleanplate.engine.storage.files import write_atomically
from cleanplate.engine.storage.solve import MANIFEST_NAME
from cleanplate.errors import CleanplateError, MachineError
from cleanplate.plugin.batch.graph import Graph
from cleanplate.plugin.batch.job_spec import FAILURE_FILE_NAME, JobSpec
from cleanplate.plugin.runner import run_graph, run_job


def run_step(
    job_spec: JobSpec,
    context: ExecutionContext,
    step: str,
    chunk: Sequence[int] | None,
    overwrite: bool,
    defer_errors: bool,
) -> str | None:
    """Do as `run_job`. With `defer_errors`, return the message of a shot that cannot be solved.

    No retry fixes such a shot, and `openjd run` stops every shot at the first step that fails. So
    the error is stored for the closing step, and the shot's later steps are skipped. A solve has
    read every input, so any error after it is raised, for the farm to retry the task.
    """
    directory = job_spec.solve_directory
    if directory is None:
        if defer_errors:
            raise CleanplateError("--on-error defer stores errors with the solve: give --solve")
        run_job(job_spec, context, step, chunk, overwrite)
        return None
    failure_path, may_solve = directory / FAILURE_FILE_NAME, step in ("", "prepare", "solve")
    is_shared_task = step == "prepare" and chunk  # others run beside it, and may have failed
    if may_solve and not is_shared_task and failure_path.exists():
        failure_path.unlink(missing_ok=True)
    if defer_errors and failure_path.exists():
        return "the solve step of this shot failed"
    # Beside the solve, where a retry finds it on any machine.
    step_cache = Cache(directory / "unfinished", limit_bytes=sys.maxsize)
    if step in ("prepare", "solve") and not os.environ.get("CLEANPLATE_CACHE"):
        context = replace(context, cache=step_cache)
    graph = None
    try:
        graph = Graph(job_spec, context)
        run_graph(graph, step, chunk, overwrite)
    except CleanplateError as error:
        lost_inputs = graph is None and (directory / MANIFEST_NAME).exists()
        if not (defer_errors and may_solve) or lost_inputs or isinstance(error, MachineError):
            raise
        with write_atomically(failure_path) as partial_path:
            partial_path.write_text(str(error), encoding="utf-8", errors="backslashreplace")
        return str(error)
    if step == "solve":
        with suppress(OSError):
            step_cache.clear_entries()
            step_cache.directory.rmdir()
    return None
