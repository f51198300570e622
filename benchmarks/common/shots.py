"""Build removal shots with a known background, from the recipes in shots.json.

A shot's directory holds sequences numbered from 1001. Every shot has plate/ (with the occluder),
matte/, truth/ (without it) and scored/ (the background to reconstruct). Some kinds add:

    subject/  keep, subject: the occluded part of the clip's labelled object
    keep/     keep: its visible part
    effects/  shadow, reflection: the occluder and all pixels that it changes
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.common.effects import GAMMA, cast_reflection, cast_shadow
from benchmarks.common.footage import FIRST_FRAME, read_clip, write_image

ShotSpec = dict[str, Any]
SceneFrame = tuple[np.ndarray, np.ndarray, np.ndarray]  # truth, subject mask, camera homography
MIN_EFFECT_DIFFERENCE = 2 / 255
RIG_COLOUR = np.float32([0.1, 0.8, 0.2])


def build_shot(shot_spec: ShotSpec, footage_directory: Path, shot_directory: Path) -> None:
    """Write the sequences of `shot_spec` into `shot_directory`."""
    frame_count = shot_spec["frames"]
    is_linear = shot_spec.get("format") == "exr"
    suffix = "exr" if is_linear else "png"
    scene = (
        _render_planar_scene(shot_spec, footage_directory)
        if "wall" in shot_spec
        else _read_clip_scene(shot_spec, footage_directory)
    )
    actor = read_clip(footage_directory / shot_spec["actor"]) if "actor" in shot_spec else None
    rng = np.random.default_rng(shot_spec.get("seed", 0))
    for index, (ground_truth, subject_mask, homography) in enumerate(scene):
        progress = index / (frame_count - 1)
        colour, alpha = _render_occluder(
            shot_spec, actor, index, progress, subject_mask.shape, homography
        )
        background = ground_truth
        if "shadow" in shot_spec:
            background = cast_shadow(background, alpha, **shot_spec["shadow"])
        if "reflection" in shot_spec:
            background = cast_reflection(
                background, colour, alpha, index, **shot_spec["reflection"]
            )
        plate = background + alpha[..., None] * (colour - background)
        pair = np.stack([ground_truth, plate])
        if is_linear:
            pair = pair**GAMMA * (1 + 15 * pair**8)  # highlights reach 16
        if "stops" in shot_spec:
            gain = _compute_illumination(shot_spec["stops"], progress, subject_mask.shape)
            pair = pair * gain ** (1 if is_linear else 1 / GAMMA)
        if "grain" in shot_spec:
            pair = pair + _generate_grain(pair[0], shot_spec["grain"], rng)
        covered = alpha > 0.01
        hole = (
            covered
            if shot_spec.get("soft")
            else _dilate_with_disc(covered, round(subject_mask.shape[1] / 200))
        )
        matte = alpha * covered if shot_spec.get("soft") else hole
        sequences = {"truth": pair[0], "plate": pair[1], "matte": matte}
        if "shadow" in shot_spec or "reflection" in shot_spec:
            changed = np.abs(background - ground_truth).max(axis=2) > MIN_EFFECT_DIFFERENCE
            hole = sequences["effects"] = hole | _dilate_with_disc(changed, 2)
        sequences["scored"] = hole & ~_dilate_with_disc(subject_mask, 5)
        if shot_spec["kind"] in ("keep", "subject"):
            sequences["subject"] = subject_mask & hole
        if shot_spec["kind"] == "keep":
            sequences["keep"] = subject_mask & ~covered
        for name, image in sequences.items():
            extension = suffix if image.ndim == 3 else "png"
            write_image(shot_directory / name / f"{name}.{FIRST_FRAME + index}.{extension}", image)


def _read_clip_scene(shot_spec: ShotSpec, footage_directory: Path) -> Iterator[SceneFrame]:
    frames, labels = read_clip(footage_directory / shot_spec["clip"])
    start = shot_spec.get("start", 0)
    for index in range(start, start + shot_spec["frames"]):
        yield frames[index], labels[index] > 0, np.eye(3)


def _render_planar_scene(shot_spec: ShotSpec, footage_directory: Path) -> Iterator[SceneFrame]:
    """Yield views of a mosaic of stills from a drifting, jittering camera, at any resolution."""
    width, height = shot_spec["size"]
    stills = [
        still
        for name in shot_spec["wall"]
        for still in read_clip(footage_directory / name)[0][::16]
    ]
    column_count = int(np.ceil(width / 854))
    stills = [stills[index * 7 % len(stills)] for index in range(column_count * column_count)]
    mosaic = np.vstack(
        [
            np.hstack(stills[row * column_count : (row + 1) * column_count])
            for row in range(column_count)
        ]
    )
    corners = np.float32([[0, 0], [1, 0], [1, 1], [0, 1]]) * np.float32([width, height])
    rng = np.random.default_rng(shot_spec.get("seed", 0))
    drift = rng.normal(0, 0.01, (4, 2)) + np.array([0.04, 0.01])
    for index in range(shot_spec["frames"]):
        offset = drift * index / shot_spec["frames"] + rng.normal(0, 0.0005, 2)
        homography = cv2.getPerspectiveTransform(corners + np.float32(offset * width), corners)
        view = cv2.warpPerspective(
            mosaic,
            homography,
            (width, height),
            flags=cv2.INTER_LANCZOS4,
            borderMode=cv2.BORDER_REFLECT,
        )
        yield view.clip(0, 1), np.zeros((height, width), bool), homography


def _render_occluder(
    shot_spec: ShotSpec,
    actor: tuple[list[np.ndarray], list[np.ndarray]] | None,
    index: int,
    progress: float,
    shape: tuple[int, ...],
    homography: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the colour and alpha of an actor, a box or wires, at `progress` (0 to 1)."""
    height, width = shape
    start, end = np.float32(shot_spec["path"]) * [width, height]
    x, y = start + (end - start) * progress
    if actor:
        image, mask = actor[0][index], (actor[1][index] > 0).astype(np.float32)
        rows, columns = np.nonzero(mask)
        scale = shot_spec["scale"] * height / mask.shape[0]
        transform = np.float32(
            [[scale, 0, x - scale * columns.mean()], [0, scale, y - scale * rows.mean()]]
        )
        blur_size = (
            (21, 3) if shot_spec.get("soft") else (3, 3)
        )  # soft: motion blur, matte not dilated
        alpha = cv2.warpAffine(cv2.GaussianBlur(mask, blur_size, 0), transform, (width, height))
        return cv2.warpAffine(image, transform, (width, height)), alpha
    shape_mask = np.zeros(shape, np.uint8)
    if "box" in shot_spec:
        half_width, half_height = np.float32(shot_spec["box"]) * [width / 2, height / 2]
        corner = round(x - half_width), round(y - half_height)
        cv2.rectangle(shape_mask, corner, (round(x + half_width), round(y + half_height)), 255, -1)
    for slope in shot_spec.get("wires", []):
        bottom = round(x + slope * width), height
        cv2.line(shape_mask, (round(x - slope * width / 4), 0), bottom, 255, 2, cv2.LINE_AA)
    if shot_spec["kind"] in ("hidden", "structure"):  # always occludes the same background
        shape_mask = cv2.warpPerspective(shape_mask, homography, (width, height))
    return RIG_COLOUR, shape_mask / np.float32(255)


def _compute_illumination(stops: float, progress: float, shape: tuple[int, ...]) -> np.ndarray:
    """Return a linear gain: a fade, a flicker and a soft shadow that crosses the frame."""
    x = np.linspace(0, 1, shape[1], dtype=np.float32)[None, :, None]
    shadow = np.exp(-(((x - 1 + progress) / 0.3) ** 2))
    return np.exp2(-stops * (progress + 0.5 * shadow + 0.1 * (1 + float(np.sin(progress * 40)))))


def _generate_grain(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Return correlated noise that is strongest in blue and increases with brightness."""
    noise = cv2.GaussianBlur(rng.standard_normal(image.shape, np.float32), (0, 0), 0.6)
    return noise / noise.std() * strength * np.float32([1, 0.8, 1.4]) * np.sqrt(image + 0.01)


def _dilate_with_disc(mask: np.ndarray, radius: int) -> np.ndarray:
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    return cv2.dilate(mask.astype(np.uint8), disc) > 0
