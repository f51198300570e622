"""Scores of a removal against the true background, and of mattes against the true labels."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import OpenImageIO as oiio

from benchmarks.common.footage import FIRST_FRAME, list_frame_files, read_image, read_matte

EFFECTS_MARGIN_PIXELS = 32  # a removal from a prompt may change this much around the true effects


@dataclass(frozen=True)
class RemovalScore:
    """`detail`, `structure` and `motion` are relative to the ground truth: 1 is a match."""

    psnr: float  # dB in the hole alone; an occluded subject weighs as much as the background
    detail: float  # RMS of the high frequencies: below 1 is blurred
    structure: float  # RMS of the middle frequencies in the hole's interior
    motion: float  # RMS change along the true flow: below 1 is frozen, above 1 is flicker
    outside: int  # pixels changed outside the matte, or in the visible part of a kept object


@dataclass(frozen=True)
class MatteScore:
    """Percentages. The first three follow Le (2019, table 3.2): both sides dilated by 15 x 15."""

    recall: float
    precision: float
    iou: float
    j: float  # IoU with no dilation
    f: float  # F-measure of the boundaries, within 2 pixels


def score_removal(shot_directory: Path, output_directory: Path) -> RemovalScore:
    """Score the frames in `output_directory` against a shot from `shots.build_shot`.

    In a shot with effects/, error outside the effects is added to the error in the hole.
    """
    plate_paths = list_frame_files(shot_directory / "plate")
    regions = [name for name in ("scored", "subject") if (shot_directory / name).exists()]
    errors, areas = np.zeros(len(regions)), np.zeros(len(regions))
    detail, structure, motion = np.zeros((3, 2))
    outside_count, previous_images, has_effects = 0, None, (shot_directory / "effects").exists()
    for index, path in enumerate(_list_output_files(output_directory, len(plate_paths))):
        if _read_format(path) != _read_format(plate_paths[index]):
            raise ValueError(f"{path} differs from the plate in size, channels or pixel type")
        filled, ground_truth = (
            read_image(path),
            read_image(list_frame_files(shot_directory / "truth")[index]),
        )
        if has_effects:
            effects = _read_mask(shot_directory / "effects", index)
            protected = ~_dilate_mask(effects, 2 * EFFECTS_MARGIN_PIXELS + 1)
            errors += np.square(filled - ground_truth).mean(2)[~effects].sum()
        else:
            protected = ~_read_mask(shot_directory / "matte", index)
            if (shot_directory / "keep").exists():
                protected |= _read_mask(shot_directory / "keep", index)
        outside_count += int((filled != read_image(plate_paths[index])).any(2)[protected].sum())

        window = _compute_padded_window(~protected)
        pair = [_compress_highlights(image[window], path) for image in (filled, ground_truth)]
        masks = [_read_mask(shot_directory / name, index)[window] for name in regions]
        squared_error = np.square(pair[0] - pair[1]).mean(2)
        errors += [squared_error[mask].sum() for mask in masks]
        areas += [mask.sum() for mask in masks]
        hole = np.any(masks, axis=0)
        interior = cv2.erode(hole.astype(np.uint8), np.ones((17, 17), np.uint8)) > 0
        detail += [np.square(image - _blur_image(image, 1.5))[hole].sum() for image in pair]
        structure += [
            np.square(_blur_image(image, 2) - _blur_image(image, 5))[
                interior if interior.any() else hole
            ].sum()
            for image in pair
        ]
        if previous_images:
            previous_pair = [_compress_highlights(image[window], path) for image in previous_images]
            positions = _estimate_source_positions(pair[1], previous_pair[1])
            warped = [
                cv2.remap(image, positions, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
                for image in previous_pair
            ]
            motion += [np.square(a - b)[hole].sum() for a, b in zip(pair, warped, strict=True)]
        previous_images = filled, ground_truth
    ratios = [float(np.sqrt(actual / expected)) for actual, expected in (detail, structure, motion)]
    psnr = float(-10 * np.log10(max(np.mean(errors / areas), 1e-12)))
    return RemovalScore(psnr, *ratios, outside_count)


def score_mattes(
    labels: list[np.ndarray], output_directory: Path, prompt_index: int = 0
) -> MatteScore:
    """Score the mattes in `output_directory`, averaged over all frames but `prompt_index`."""
    rows = []
    for index, path in enumerate(_list_output_files(output_directory, len(labels))):
        if index == prompt_index:
            continue
        expected, actual = labels[index] > 0, read_matte(path) > 0.5
        dilated_expected, dilated_actual = _dilate_mask(expected, 15), _dilate_mask(actual, 15)
        expected_edge, actual_edge = (mask & _dilate_mask(~mask, 3) for mask in (expected, actual))
        edge_recall = _compute_coverage(_dilate_mask(actual_edge, 5), expected_edge)
        edge_precision = _compute_coverage(_dilate_mask(expected_edge, 5), actual_edge)
        regions = dilated_expected, dilated_actual, dilated_expected | dilated_actual
        rows.append(
            [
                *(
                    _compute_coverage(dilated_expected & dilated_actual, region)
                    for region in regions
                ),
                _compute_coverage(expected & actual, expected | actual),
                2 * edge_recall * edge_precision / max(edge_recall + edge_precision, 1e-9),
            ]
        )
    return MatteScore(*map(float, 100 * np.mean(rows, axis=0)))


def _list_output_files(directory: Path, count: int) -> list[Path]:
    files = list_frame_files(directory)
    if [int(file.suffixes[-2][1:]) for file in files] != [*range(FIRST_FRAME, FIRST_FRAME + count)]:
        raise ValueError(f"{directory} does not hold {count} frames numbered from {FIRST_FRAME}")
    return files


def _read_format(path: Path) -> tuple[int, int, int, str]:
    spec = oiio.ImageBuf(str(path)).nativespec()
    return spec.width, spec.height, spec.nchannels, str(spec.format)


def _read_mask(directory: Path, index: int) -> np.ndarray:
    return read_matte(list_frame_files(directory)[index]) > 0


def _compute_padded_window(mask: np.ndarray, margin: int = 96) -> tuple[slice, slice]:
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    rows = slice(max(0, y - margin), y + height + margin)
    return rows, slice(max(0, x - margin), x + width + margin)


def _compute_coverage(mask: np.ndarray, region: np.ndarray) -> float:
    return float(mask[region].mean()) if region.any() else 1.0


def _dilate_mask(mask: np.ndarray, size: int) -> np.ndarray:
    return cv2.dilate(mask.astype(np.uint8), np.ones((size, size), np.uint8)) > 0


def _blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _estimate_source_positions(current: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Return the (x, y) in `previous` of each pixel of `current`."""
    grey = [(image.mean(2).clip(0, 1) * 255).astype(np.uint8) for image in (current, previous)]
    flow = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(*grey, None)
    return flow + np.indices(current.shape[:2], np.float32)[::-1].transpose(1, 2, 0)


def _compress_highlights(image: np.ndarray, path: Path) -> np.ndarray:
    """Compress scene-linear values so that highlights count without outweighing the rest."""
    if path.suffix != ".exr":
        return image
    return np.log1p(30 * np.maximum(image, -0.01)) / np.float32(np.log1p(30))
