"""Write a job's output: complete files only, never over an input, and nothing twice."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.storage.files import delete_partial_files
from cleanplate.errors import CleanplateError
from cleanplate.plugin.batch.graph import Graph
from cleanplate.plugin.batch.journal import Journal
from cleanplate.plugin.batch.paths import refuse_existing, refuse_input_overwrite, refuse_unwritable
from cleanplate.plugin.media import side_data
from cleanplate.plugin.media.clips import RenderedFrame
from cleanplate.plugin.media.encoding import Encoding
from cleanplate.plugin.media.names import Pattern, format_frame_list, is_directory_path


class OutputWriter:
    """The output files of one job, by frame in `paths`. Building it checks that they are valid.

    `check_range` also scans a movie plate for values that the output's depth would clip. `notes`
    has a line for each kind of data that the output leaves out.
    """

    def __init__(self, graph: Graph, overwrite: bool, check_range: bool = True) -> None:
        self._graph, self._overwrite = graph, overwrite
        job_spec, shot = graph.job_spec, graph.shot
        self.frames = list(job_spec.frames or shot.frames)
        if outside := [frame for frame in self.frames if frame not in shot.frames]:
            raise CleanplateError(
                f"frames {format_frame_list(outside):.60} are not in the shot: "
                f"use frames within {format_frame_list(shot.frames)}"
            )
        self.paths = self._build_paths()
        first_path = self.paths[self.frames[0]]
        self._encoding = Encoding(first_path.suffix.lower(), job_spec.depth, job_spec.codec)
        self.is_movie = self._encoding.format.is_movie
        arguments = graph.plate, self._encoding, self._choose_depth(), graph.outputs_plate
        if self.is_movie:
            from cleanplate.plugin.media.write_movie import MovieWriter

            self._movie_writer = MovieWriter(*arguments, self._count_channels(), self.frames)
            self.notes = self._movie_writer.notes
        else:
            from cleanplate.plugin.media.write_images import ImageWriter

            self._image_writer = ImageWriter(*arguments, check_range)
            self.notes = self._image_writer.notes
        refuse_input_overwrite(self.paths.values(), graph.list_input_paths())
        refuse_unwritable(first_path.parent)
        is_chunkable = job_spec.solve_directory and not self.is_movie
        self.journal = Journal(graph, None if is_chunkable else self.frames)

    def check_alpha(self) -> None:
        """Refuse an output that would clip premultiplied colour. The solve must be complete."""
        if self._graph.outputs_plate:
            writer = self._movie_writer if self.is_movie else self._image_writer
            side_data.check_unpremultiplication(self._graph.plate, self._encoding, writer)

    def list_pending_frames(self, frames: Sequence[int]) -> list[int]:
        """Return the `frames` that this job has yet to write. Refuse a file that is in the way."""
        paths = dict.fromkeys(self.paths[frame] for frame in frames)
        pending_paths = {path: None for path in paths if not self.journal.is_written(path)}
        for path in pending_paths:
            refuse_existing(path, self._overwrite)
        return [frame for frame in frames if self.paths[frame] in pending_paths]

    def write_frames(self, frames: Sequence[int]) -> None:
        """Render and write `frames`. For a movie they are all of the job's frames, or none."""
        context = self._graph.context
        if not self.is_movie:
            context.run_parallel("Writing", self._write_image, frames)
        elif frames:
            with self.journal.write_file(self.paths[frames[0]], self._overwrite) as partial_path:
                planes = context.map_parallel("Encoding", self._convert_movie_frame, frames)
                self._movie_writer.write_movie(partial_path, planes, context.threads)
            for frame in frames:
                self.journal.store.get_record_path(f"frame{frame}").unlink(missing_ok=True)
        delete_partial_files([self.paths[frame] for frame in frames])

    def stage_frames(self, frames: Sequence[int]) -> None:
        """Render `frames` of a movie into the journal's store, for the encode step."""

        def stage_frame(frame: int) -> None:
            if self.journal.store.read_record(f"frame{frame}") is None:
                result = self._graph.render_frame(frame)
                window = result.window
                if result.plate is None:
                    window = Window.from_mask(np.count_nonzero(result.image, axis=2))
                record = {"window": np.array(window), "pixels": result.image[window.slices]}
                self.journal.store.write_record(f"frame{frame}", record)

        self._graph.context.run_parallel("Writing", stage_frame, frames)

    def _write_image(self, frame: int) -> None:
        writer, with_layers = self._image_writer, self._encoding.format.name == "openexr"
        result = self._graph.render_frame(frame, with_layers, writer.get_required_window)
        with self.journal.write_file(self.paths[frame], self._overwrite) as partial_path:
            writer.write_frame(partial_path, frame, result)

    def _convert_movie_frame(self, frame: int) -> list[Image]:
        return self._movie_writer.convert_frame(frame, self._load_or_render_frame(frame))

    def _load_or_render_frame(self, frame: int) -> RenderedFrame:
        graph, canvas = self._graph, self._graph.shot.canvas
        if (record := self.journal.store.read_record(f"frame{frame}")) is None:
            return graph.render_frame(frame)
        window = Window(*record["window"].tolist())
        if not graph.outputs_plate:
            return RenderedFrame(crop_or_pad(record["pixels"], window, canvas), canvas)
        plate = graph.shot.plate.read_window(frame, canvas)
        image = plate.copy()
        image[window.slices] = record["pixels"]
        return RenderedFrame(image, window, plate)

    def _build_paths(self) -> dict[int, Path]:
        job_spec, source = self._graph.job_spec, self._graph.plate.source
        output = job_spec.output
        if job_spec.output_is_directory or is_directory_path(output):
            return {frame: output / source.files[frame].name for frame in self.frames}
        if Encoding(output.suffix.lower(), codec=job_spec.codec).format.is_movie:
            return dict.fromkeys(self.frames, output)
        if pattern := Pattern.parse_pattern(output):
            return {frame: pattern.get_path(frame) for frame in self.frames}
        if len(self.frames) > 1:
            raise CleanplateError(
                f"{output} names one file for {len(self.frames)} frames: "
                f"write {output.stem}.####{output.suffix}"
            )
        return {self.frames[0]: output}

    def _choose_depth(self) -> str:
        """Return the depth, a key of encoding.DEPTH_DTYPES, that holds the output without loss."""
        values, source = self._graph.values, self._graph.plate.source
        if values.get("view") in ("result", "patch"):
            is_converted = source.depth != "float" and not source.is_exact and not self.is_movie
            return "16" if is_converted else source.depth
        depths = self._encoding.format.depths.split()
        is_soft = values["feather"] if "feather" in values else values["edge"] == "soft"
        return "16" if is_soft and "16" in depths else depths[0]

    def _count_channels(self) -> int:
        count, view = len(self._graph.plate.source.channels), self._graph.values.get("view", "")
        return {"result": count, "patch": 4 if count >= 3 else 2, "origin": 3}.get(view, 1)
