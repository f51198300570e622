"""Write the frame to paint and the mask of its missing area, for `cleanplate paint`."""

from dataclasses import replace
from pathlib import Path

from cleanplate.engine.execution import ExecutionContext
from cleanplate.errors import CleanplateError
from cleanplate.plugin.batch.graph import Graph
from cleanplate.plugin.batch.job_spec import JobSpec
from cleanplate.plugin.batch.output_writer import OutputWriter
from cleanplate.plugin.media.clean_plate import get_mask_path


def write_paint_frame(
    job_spec: JobSpec, frame: int | None, context: ExecutionContext, overwrite: bool
) -> tuple[int, Path, Path]:
    """Write `frame` of the removal, by default the best to paint. Return it, and both paths."""

    def open_writer(**fields: object) -> tuple[Graph, OutputWriter]:
        graph = Graph(replace(job_spec, **fields), context)  # type: ignore[arg-type]
        return graph, OutputWriter(graph, overwrite)

    graph = Graph(job_spec, context)
    # The output is checked before the solve, as far as it can be without knowing the frame.
    writer = open_writer(frames=(graph.shot.frames[0] if frame is None else frame,))[1]
    if writer.is_movie:
        raise CleanplateError(f"a frame to paint cannot be the movie {job_spec.output}: write .exr")
    try:
        solve = graph.node.get_solve()
        frame = graph.remove_node.select_paint_frame(frame)
        outputs = [open_writer(frames=(frame,))]
        path = outputs[0][1].paths[frame]
        mask_fields = {"output": get_mask_path(path), "output_is_directory": False, "depth": ""}
        controls = job_spec.controls | {"view": "missing"}
        outputs.append(open_writer(frames=(frame,), controls=controls, codec="", **mask_fields))
        pending = [writer.list_pending_frames([frame]) for _, writer in outputs]
        for (output_graph, writer), frames in zip(outputs, pending, strict=True):
            output_graph.node.adopt_solve(solve)
            output_graph.plate.match_solve(solve)
            writer.check_alpha()
            writer.write_frames(frames)
            writer.journal.delete_entries(writer.paths.values())
    finally:
        context.cache.evict_entries(finished=True)
    return frame, path, get_mask_path(path)
