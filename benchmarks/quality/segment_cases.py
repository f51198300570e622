"""Segment's behaviour beyond run.py: identities, blur, large plates, wires, latency and memory.

    python -m benchmarks.quality.segment_cases identities FOOTAGE_WITH_PALETTE_MASKS
    python -m benchmarks.quality.segment_cases blur|large|wires|correction|memory FOOTAGE

All but `identities` and `correction` composite known shapes, so their ground truth is exact.
"""

import argparse
import json
import os
import resource
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import OpenImageIO as oiio

import cleanplate
from benchmarks.common.footage import (
    FIRST_FRAME,
    list_clips,
    list_frame_files,
    read_clip,
    write_image,
    write_plate,
)
from benchmarks.common.measure import print_row, time_call
from benchmarks.common.prompts import simulate_strokes
from benchmarks.speed.host import Footage, open_host
from cleanplate.plugin.ofx import bundle


@dataclass(frozen=True)
class LazyFrames(Sequence[np.ndarray]):
    """A sequence that holds no frame in memory."""

    render_frame: Callable[[int], np.ndarray]
    frame_count: int

    def __len__(self) -> int:
        return self.frame_count

    def __getitem__(self, index):
        return self.render_frame(range(self.frame_count)[index])


def track_mask(
    frames: Sequence[np.ndarray], mask: np.ndarray, edge: str = "tight"
) -> Sequence[np.ndarray]:
    """Return the float32 mattes that Segment tracks from a bool `mask` of the first frame."""
    return cleanplate.segment(frames, keys={0: mask}, edge=edge)


def compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    """Return the intersection over union of two bool masks, or 0 if both are empty."""
    return float((first & second).sum() / max((first | second).sum(), 1))


def read_uint8_clip(clip: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return a clip's uint8 RGB frames and its label images."""
    frames, labels = read_clip(clip)
    return [np.uint8(frame * 255 + 0.5) for frame in frames], labels


def composite_over(
    background: np.ndarray, premultiplied: np.ndarray, alpha: np.ndarray
) -> np.ndarray:
    """Return uint8 RGB: `premultiplied` (0 to 255) with `alpha` (0 to 1) over `background`."""
    return np.uint8(np.clip(premultiplied + background * (1 - alpha[..., None]) + 0.5, 0, 255))


def extract_sprite(clip: Path, height: int) -> np.ndarray:
    """Return a clip's object on its first frame, as premultiplied RGBA of this height."""
    frames, labels = read_uint8_clip(clip)
    (x, y, columns, rows), alpha = cv2.boundingRect(labels[0]), np.float32(labels[0] > 0)[..., None]
    sprite = np.dstack([frames[0] * alpha, alpha])[y : y + rows, x : x + columns]
    return cv2.resize(sprite, None, fx=height / rows, fy=height / rows)


def translate_sprite(sprite: np.ndarray, shape: Sequence[int], x: float, y: float) -> np.ndarray:
    """Return `sprite` at (x, y) on a transparent canvas of `shape` (height, width)."""
    return cv2.warpAffine(sprite, np.float32([[1, 0, x], [0, 1, y]]), (shape[1], shape[0]))


def track_labels(frames: list[np.ndarray], first_labels: np.ndarray) -> list[list[np.ndarray]]:
    """Return, for each frame, a bool mask of each label, from the command line's EXR layers."""
    with tempfile.TemporaryDirectory() as name:
        directory, labels = Path(name), np.unique(first_labels)[1:]
        command = ["cleanplate", "segment", write_plate(directory, frames), "--edge=tight"]
        for label in labels:
            write_image(directory / f"key-{label}" / "key.png", first_labels == label)
            command += ["--key", f"label{label}:{FIRST_FRAME}={directory}/key-{label}/key.png"]
        output = directory / "result" / "result.####.exr"
        subprocess.run([*command, "-o", output], stdout=subprocess.DEVNULL, check=True)
        masks = []
        for path in list_frame_files(output.parent):
            image = oiio.ImageBuf(str(path))
            layers = image.get_pixels(oiio.FLOAT, image.roi_full) > 0.5
            masks.append([layers[..., image.spec().channelindex(f"label{n}.A")] for n in labels])
    return masks


def run_identities_case(footage_directory: Path) -> None:
    """Print each object's IoU, with and without dilation, and the count of identity swaps."""
    for clip in list_clips(footage_directory):
        frames, labels = read_clip(clip)
        objects, tracked = np.unique(labels[0])[1:], track_labels(frames, labels[0])
        scores, swap_count = [], 0
        for index, masks in enumerate(tracked[1:], 1):
            true_masks = [labels[index] == label for label in objects]
            ious = np.array(
                [
                    [compute_iou(matte, ground_truth) for ground_truth in true_masks]
                    for matte in masks
                ]
            )
            swap_count += int((ious.max(axis=1) > ious.diagonal() + 0.1).sum())
            pairs = list(zip(masks, true_masks, strict=True))
            both_empty = [not (matte.any() or ground_truth.any()) for matte, ground_truth in pairs]
            dilated_iou = [
                compute_iou(*(cv2.dilate(np.uint8(x), np.ones((15, 15))) > 0 for x in p))
                for p in pairs
            ]
            scores.append(np.maximum([dilated_iou, ious.diagonal()], both_empty))
        dilated_iou, exact_iou = np.round(100 * np.mean(scores, axis=0), 1)
        print(f"{clip.name}  iou={dilated_iou} j={exact_iou} swapped={swap_count}")


def run_blur_case(footage_directory: Path) -> None:
    """Score mattes of motion-blurred objects. Areas are multiples of the true non-zero area."""
    clip_paths, frame_count, radii = list_clips(footage_directory), 7, np.arange(0, 40, 0.5)
    exposures = [(24, 0.5), (12, 0.5), (24, 1.0), (32, 0.25), (16, 0.75)]  # speed and shutter
    rows = []
    for index, clip in enumerate(clip_paths):
        speed, shutter = exposures[index % len(exposures)]
        sprite = extract_sprite(clip, 220)
        backgrounds = read_uint8_clip(clip_paths[index - 1])[0][:frame_count]
        layers = []
        for frame in range(frame_count):
            times = frame + shutter * np.linspace(-0.5, 0.5, 25)
            positions = zip(60 + speed * times, 20 + speed * times * (index % 3) / 6, strict=True)
            layers.append(
                sum(translate_sprite(sprite, backgrounds[0].shape, *xy) for xy in positions) / 25
            )
        frames = [
            composite_over(g, x[..., :3], x[..., 3])
            for g, x in zip(backgrounds, layers, strict=True)
        ]
        key_mask = translate_sprite(sprite, backgrounds[0].shape, 60, 20)[..., 3] > 0.5
        results = [track_mask(frames, key_mask, edge) for edge in ("cover", "tight", "soft")]
        totals = np.zeros(3)
        dilation_counts, errors = np.zeros((2, len(radii))), []
        for frame, layer in enumerate(layers):
            alpha = layer[..., 3]
            ground_truth = alpha > 1 / 255
            cover, tight, soft = (mattes[frame] for mattes in results)
            totals += ground_truth.sum(), cover[ground_truth].sum(), cover.sum()
            distance = cv2.distanceTransform(np.uint8(tight == 0), cv2.DIST_L2, cv2.DIST_MASK_5)
            dilation_counts += [
                np.searchsorted(np.sort(x, None), radii, "right")
                for x in (distance[ground_truth], distance)
            ]
            errors.append(
                [np.abs(x - alpha)[ground_truth & (alpha < 0.99)].mean() for x in (soft, tight)]
            )
        radius_index = min(np.searchsorted(dilation_counts[0], totals[1]), len(radii) - 1)
        rows.append(
            [
                *(totals[1:] / totals[0] * (100, 1)),
                dilation_counts[1, radius_index] / totals[0],
                *np.mean(errors, 0),
            ]
        )
        _print_blur_row(f"{clip.name:14} {speed} px {360 * shutter:3.0f} deg", rows[-1])
    _print_blur_row("mean", np.mean(rows, axis=0))


def _print_blur_row(label: str, row: Sequence[float]) -> None:
    names = "covered", "area", "dilation_area", "soft_error", "tight_error"
    print_row(f"{label:28}", dict(zip(names, row, strict=True)))


def run_large_case(footage_directory: Path) -> None:
    """Print the edge error on a UHD shot, and on its quarter-size proxy after upscaling."""
    size, frame_count, clip_paths = (3840, 2160), 5, list_clips(footage_directory)
    angles = np.linspace(0, 2 * np.pi, 4000)
    radius = 600 + 90 * np.sin(5 * angles) + 6 * np.sin(110 * angles)
    alpha = np.zeros((1500, 1500), np.uint8)
    outline = 750 + radius[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
    cv2.fillPoly(alpha, [np.int32(outline * 16)], 255, cv2.LINE_AA, 4)
    colour = cv2.resize(read_uint8_clip(clip_paths[0])[0][0], (1500, 1500)) * 0.4 + (130, 40, 20)
    sprite = np.float32(np.dstack([colour, np.ones_like(alpha)]) * alpha[..., None] / 255)
    backgrounds = [
        cv2.resize(frame, size) for frame in read_uint8_clip(clip_paths[-1])[0][:frame_count]
    ]
    layers = [
        translate_sprite(sprite, size[::-1], 900 + 25 * index, 300) for index in range(frame_count)
    ]
    frames = [
        composite_over(g, x[..., :3], x[..., 3]) for g, x in zip(backgrounds, layers, strict=True)
    ]
    true_masks = [layer[..., 3] > 0.5 for layer in layers]
    for name, scale in ("plate", 1), ("proxy", 0.25):
        scaled_frames = [
            cv2.resize(x, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) for x in frames
        ]
        mask = cv2.resize(np.float32(true_masks[0]), scaled_frames[0].shape[1::-1]) > 0.5
        mattes = track_mask(scaled_frames, mask)
        error_counts = [
            ((cv2.resize(mattes[i], size) > 0.5) != true_masks[i]).sum()
            for i in range(1, frame_count)
        ]
        error = np.mean(error_counts) / cv2.arcLength(np.float32(outline), True)
        print(f"{name}  edge_error_px={error:.2f}")


def run_wires_case(footage_directory: Path) -> None:
    """Score a swinging wire 2 pixels wide, from one stroke with up to 4 pixels of error."""
    frame_count, rows = 20, []
    for index, clip in enumerate(list_clips(footage_directory)):
        backgrounds = read_uint8_clip(clip)[0][:frame_count]
        y, x = np.indices(backgrounds[0].shape[:2], np.float32)

        def compute_wire_y(x: np.ndarray, frame_index: int) -> np.ndarray:
            return (
                150
                + 0.12 * x
                - 2e-4 * (x - 400) ** 2
                + 30 * np.sin(frame_index / 4) * (0.3 + x / 850)
            )

        colour = np.float32([(25, 25, 30), (225, 225, 220)][index % 2])
        distances = [
            np.abs(y - compute_wire_y(x, frame_index)) for frame_index in range(frame_count)
        ]
        alphas = [np.clip(1.5 - distance, 0, 1) for distance in distances]
        frames = [
            composite_over(g, a[..., None] * colour, a)
            for g, a in zip(backgrounds, alphas, strict=True)
        ]
        xs = np.linspace(0.05, 0.95, 7) * x.shape[1]
        points = np.column_stack([xs, compute_wire_y(xs, 0) + np.array([3, -4, 2, 4, -3, 0, 2])])
        strokes = [{"object": "wire", "frame": 0, "kind": "add", "points": points.tolist()}]
        mattes = [matte > 0 for matte in cleanplate.segment(frames, strokes, edge="cover")]
        covered = np.mean([m[a > 0].mean() for m, a in zip(mattes, alphas, strict=True)])
        rows.append([100 * covered, np.mean([m.sum() for m in mattes]) / x.shape[1]])
        print(f"{clip.name:16} covered={rows[-1][0]:.1f} width_px={rows[-1][1]:.1f}", flush=True)
    print("mean             covered={:.1f} width_px={:.1f}".format(*np.mean(rows, axis=0)))


def run_correction_case(footage_directory: Path) -> None:
    """Time the OpenFX viewer's response to a stroke on a frame that is already tracked."""
    frames, labels = read_clip(list_clips(footage_directory)[-1])
    plates = [cv2.cvtColor(frame**2.2, cv2.COLOR_RGB2RGBA) for frame in frames[:24]]
    outline = simulate_strokes(np.uint8(labels[0] > 0), "outline")
    with tempfile.TemporaryDirectory() as directory:
        bundle.install_bundle(Path(directory))
        host = open_host(Path(directory))
        strokes = json.dumps({"version": 1, "strokes": outline})
        effect = host.add_node(
            "Segment", {"Source": Footage(plates)}, strokes=strokes, edge="tight"
        )
        effect.render_frame(FIRST_FRAME)
        for index in 7, 14, 21:
            x, y, width, _ = cv2.boundingRect(labels[index])
            points = [[x + width + 5, y + 40], [x + width + 15, y + 45]]
            stroke = outline[0] | {"frame": FIRST_FRAME + index, "kind": "add", "points": points}
            effect.set_values(strokes=json.dumps({"version": 1, "strokes": [*outline, stroke]}))
            seconds = time_call(effect.render_frame, FIRST_FRAME + index, viewer=True)
            print_row(f"frame {index}", {"seconds": seconds})
        host.close()


def run_memory_case(footage_directory: Path) -> None:
    """Print this process's peak memory for 50 frames and for 400."""
    clip_paths = list_clips(footage_directory)
    background, sprite = (
        read_uint8_clip(clip_paths[-1])[0][0].copy(),
        extract_sprite(clip_paths[0], 120),
    )

    def render_layer(frame: int) -> np.ndarray:
        return translate_sprite(sprite, background.shape, 300 + 250 * np.sin(frame / 40), 200)

    def render_frame(frame: int) -> np.ndarray:
        return composite_over(background, render_layer(frame)[..., :3], render_layer(frame)[..., 3])

    for frame_count in 50, 400:
        Path("/proc/self/clear_refs").write_text("5")  # Linux: reset the peak
        for _ in track_mask(LazyFrames(render_frame, frame_count), render_layer(0)[..., 3] > 0.5):
            pass
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{frame_count} frames  peak_gb={peak:.2f}")


def main() -> None:
    cases = {
        "identities": run_identities_case,
        "blur": run_blur_case,
        "large": run_large_case,
        "wires": run_wires_case,
        "correction": run_correction_case,
        "memory": run_memory_case,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("footage", type=Path)
    parser.add_argument("--cache", type=Path, help="keep the tracking here between runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CLEANPLATE_CACHE"] = str(args.cache or cache)
        cases[args.case](args.footage)


if __name__ == "__main__":
    main()
