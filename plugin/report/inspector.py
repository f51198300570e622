"""Read a job's output back from disk, measure each frame and write its preview."""

from pathlib import Path

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, convert_to_float
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.window import EMPTY_WINDOW, Window, crop_or_pad
from cleanplate.engine.review.findings import Check, Findings
from cleanplate.plugin.batch.graph import Graph
from cleanplate.plugin.media.clips import FileClip
from cleanplate.plugin.media.images import ImageSequence
from cleanplate.plugin.media.movie import Movie
from cleanplate.plugin.media.pixels import convert_channel_count
from cleanplate.plugin.media.side_data import find_out_of_range_pixels
from cleanplate.plugin.media.source import open_source
from cleanplate.plugin.report import measures
from cleanplate.plugin.report.comparison import count_changed_outside, find_rewritten_rows
from cleanplate.plugin.report.preview import write_preview
from cleanplate.plugin.report.summary import FrameSummary

WHITE_QUANTILE = 0.9  # of scene-linear values, which the measures map to 1
FILL_REASONS = "seam", "too much grain", "too little grain", Check.UNCERTAIN  # of the whole hole


class FrameInspector:
    """Compares the files `output_paths` (by frame) with the plate of `graph`."""

    def __init__(
        self, graph: Graph, output_paths: dict[int, Path], preview_directory: Path
    ) -> None:
        self._graph, self._preview_directory = graph, preview_directory
        first_frame, first_path = next(iter(output_paths.items()))
        same_format = first_path.suffix.lower() == graph.plate.get_path(first_frame).suffix.lower()
        layer = graph.job_spec.layer if same_format else ""
        source = open_source(first_path, layer, graph.context.threads, alone=True)
        if source.is_numbered:
            source = ImageSequence(first_path, output_paths, layer)
        source_frames = dict(zip(output_paths, source.files, strict=False))
        self._output = FileClip(source, graph.shot.display, source_frames, 0)
        colorspace = graph.job_spec.controls.get("colorspace") or graph.shot.colorspace
        self._display_transform = DisplayTransform(colorspace)

    def inspect_frame(self, frame: int, findings: Findings) -> FrameSummary:
        """Write the preview of `frame`, and return its measures and `findings`, without reasons."""
        plate, shot = self._graph.plate, self._graph.shot
        canvas, display = shot.canvas, shot.display
        before = shot.plate.read_window(frame, canvas)
        after = self._read_output(frame, before)
        record = self._graph.node.get_solve([frame]).read_record(frame)
        patch_window = Window(*record["window"].tolist())
        hole = crop_or_pad((record["alpha"] > 0).view(np.uint8), patch_window, canvas)
        compared = plate.get_data_window(frame) & (self._output.get_data_window(frame) | display)
        changed_count = self._count_changes(frame, before, after, hole, compared)

        hole_window = Window.from_mask(hole)
        window = hole_window.expand_window(measures.PARAMETERS.ring_width_pixels) & compared
        window = EMPTY_WINDOW if hole_window.is_empty else window
        detail = display if changed_count else window & display
        layout = write_preview(
            self._preview_directory / f"{frame}.jpg",
            before[display.slices],
            after[display.slices],
            crop_or_pad(record["origin"], patch_window, detail),
            detail.translate_window(-display.x, -display.y),
            self._display_transform,
        )
        ratios: tuple[float | None, float | None] = None, None
        if not window.is_empty:
            is_display_referred = self._display_transform.is_display_referred(before)
            ratios = _measure_fill(after[window.slices], hole[window.slices], is_display_referred)
        regions = {str(check): finding.region & display for check, finding in findings.items()}
        regions |= dict.fromkeys(FILL_REASONS, hole_window & display)
        return FrameSummary(
            frame,
            float(findings[Check.INPAINTED].value),
            *ratios,
            changed_count,
            [],
            {str(check): float(finding.value) for check, finding in findings.items()},
            {
                reason: region.translate_window(-display.x, -display.y)
                for reason, region in regions.items()
                if not region.is_empty
            },
            layout,
        )

    def _read_output(self, frame: int, before: Image) -> Image:
        """Return the output on the canvas. Rows whose bytes are the plate's need no decoding."""
        plate, canvas = self._graph.plate, self._graph.shot.canvas
        rows = find_rewritten_rows(plate.get_path(frame), self._output.get_path(frame))
        if rows is None:
            return self._output.read_window(frame, canvas)
        after, data_window = before.copy(), plate.get_data_window(frame)
        band = data_window._replace(y=data_window.y + rows.start, height=len(rows)) & canvas
        if not band.is_empty:
            after[band.slices] = self._output.read_window(frame, band)
        return after

    def _count_changes(
        self, frame: int, before: Image, after: Image, hole: Mask, compared: Window
    ) -> int:
        plate = self._graph.plate
        output = self._output.source
        is_integer_rgb = output.is_numbered and output.depth.isdigit()
        if is_integer_rgb and isinstance(plate.source, Movie) and not plate.source.is_exact:
            is_content = find_out_of_range_pixels(plate.source, frame)[..., None]
            before = np.where(is_content, before, before.clip(0, 1))
        return count_changed_outside(
            before[compared.slices],
            after[compared.slices],
            hole[compared.slices],
            plate.source,
            output,
            plate.alpha_is_matte,
        )


def _measure_fill(
    pixels: Image, hole: Mask, is_display_referred: bool
) -> tuple[float | None, float | None]:
    """Return the seam ratio and the grain ratio of the result's `pixels` around a hole."""
    image, hole = _convert_to_rgb(pixels), np.ascontiguousarray(hole)
    if not is_display_referred:  # tone-mapped like the preview, but not quantised
        white = max(np.quantile(image[::4, ::4], WHITE_QUANTILE), 1e-6)
        image = cv2.sqrt(np.abs(image / np.float32(white)))
    return measures.compute_seam_ratio(image, hole), measures.compute_grain_ratio(image, hole)


def _convert_to_rgb(image: Image) -> Image:
    """Return `image` as float32 RGB, with 0 for NaN and infinity."""
    values = convert_to_float(convert_channel_count(image, 3))
    return values if np.isfinite(values).all() else np.nan_to_num(values, posinf=0, neginf=0)
