"""Run Cleanplate on real footage, and print its scores and speed beside the baseline's.

    python -m benchmarks.quality.run remove --footage DIRECTORY [SHOT_OR_KIND ...] [--oracle]
    python -m benchmarks.quality.run segment --footage DIRECTORY [CLIP ...] [--prompt outline]
    python -m benchmarks.quality.run real --footage DIRECTORY [CLIP ...]

`remove` scores the shots of common/shots.json, which are built once under --work. Those with a
shadow or a reflection get a box as their only prompt. `real` removes a clip's labelled object from
a box. It has no ground truth, so inspect its sheet.png. All outputs stay under --work.
"""

import argparse
import json
import shlex
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks.common import effects, shots
from benchmarks.common.footage import (
    FIRST_FRAME,
    get_sequence_pattern,
    list_clips,
    list_frame_files,
    read_clip,
    read_image,
    read_matte,
    write_image,
    write_plate,
)
from benchmarks.common.measure import Row, build_module_command, measure_process, print_row
from benchmarks.common.prompts import format_box, simulate_strokes
from benchmarks.common.scores import score_mattes, score_removal

MAX_REAL_FRAME_COUNT = 40


def run_removal(name: str, shot_spec: shots.ShotSpec, args: argparse.Namespace) -> Row:
    """Return Remove's scores and cost on one shot, and the baseline's under base_ keys."""
    shot_directory = args.work / name
    source = "".join(Path(module.__file__).read_text() for module in (shots, effects))
    signature_path, signature = shot_directory / "recipe.txt", json.dumps(shot_spec) + source
    if not signature_path.exists() or signature_path.read_text() != signature:
        shutil.rmtree(shot_directory, ignore_errors=True)
        shots.build_shot(shot_spec, args.footage, shot_directory)
        signature_path.write_text(signature)
    row: Row = {}
    if not args.no_baseline:
        base = shot_directory / "base"
        floor = measure_process(build_module_command("common.floor", shot_directory, base), base)
        cost = measure_process(build_module_command("common.baseline", shot_directory, base), base)
        figures = asdict(score_removal(shot_directory, base)) | cost
        row = {f"base_{key}": value for key, value in figures.items()}
        row["floor_seconds"] = floor["seconds"]
    if not args.no_product:
        output = (
            shot_directory
            / "result"
            / f"result.####{list_frame_files(shot_directory / 'plate')[0].suffix}"
        )
        command = [
            args.program,
            "remove",
            get_sequence_pattern(shot_directory / "plate"),
            "-o",
            output,
        ]
        has_effects = (shot_directory / "effects").exists()
        if has_effects and not args.oracle:
            command += [
                "--box",
                format_box(read_matte(list_frame_files(shot_directory / "matte")[0])),
            ]
        else:
            command += [
                "--matte",
                get_sequence_pattern(shot_directory / ("effects" if has_effects else "matte")),
            ]
        if (shot_directory / "keep").exists():
            command += ["--keep", get_sequence_pattern(shot_directory / "keep")]
        cost = measure_process([*command, *shlex.split(args.options)], output.parent)
        row |= asdict(score_removal(shot_directory, output.parent)) | cost
    if "psnr" in row and "base_psnr" in row:
        row |= {
            "gain_db": row["psnr"] - row["base_psnr"],
            "speedup": row["base_seconds"] / row["seconds"],
        }
    return row


def run_segmentation(name: str, args: argparse.Namespace) -> Row:
    """Return Segment's scores and cost on the clip `name`."""
    shot_directory = args.work / f"segment-{name}"
    frames, labels = read_clip(args.footage / name)
    plate = write_plate(shot_directory, frames)
    prompt_index = len(frames) // 2 if args.middle else 0
    mask = (labels[prompt_index] > 0).astype(np.uint8)
    if args.prompt == "mask":
        write_image(shot_directory / "key.png", mask)
        prompt = ["--key", f"{FIRST_FRAME + prompt_index}={shot_directory / 'key.png'}"]
    else:
        document = {
            "version": 1,
            "strokes": simulate_strokes(mask, args.prompt, FIRST_FRAME + prompt_index),
        }
        (shot_directory / "strokes.json").write_text(json.dumps(document))
        prompt = ["--strokes", str(shot_directory / "strokes.json")]
    output = shot_directory / "result" / "result.####.png"
    command = [args.program, "segment", plate, *prompt, "--edge", "tight"]
    cost = measure_process([*command, "-o", output, *shlex.split(args.options)], output.parent)
    score = asdict(score_mattes(labels, output.parent, prompt_index))
    return score | {"s_per_frame": cost["seconds"] / len(frames), "peak_gb": cost["peak_gb"]}


def run_real_removal(name: str, args: argparse.Namespace) -> Row:
    """Remove the labelled object of the clip `name`, and write plates beside results in sheet.png.

    `left` is the mean percentage of unchanged labelled pixels, and `left_worst` the maximum.
    """
    shot_directory = args.work / f"real-{name}"
    frames, labels = read_clip(args.footage / name)
    del frames[MAX_REAL_FRAME_COUNT:], labels[MAX_REAL_FRAME_COUNT:]
    output = shot_directory / "result" / "result.####.png"
    command = [
        args.program,
        "remove",
        write_plate(shot_directory, frames),
        "--box",
        format_box(labels[0]),
    ]
    cost = measure_process([*command, "-o", output, *shlex.split(args.options)], output.parent)
    sheet_indices = np.rint(np.linspace(0, len(frames) - 1, 4))
    percentages, sheet_rows = [], []
    for index, (frame, path) in enumerate(
        zip(frames, list_frame_files(output.parent), strict=True)
    ):
        result = read_image(path)
        if labels[index].any():
            difference = np.abs(result - frame)[labels[index] > 0].max(axis=1)
            percentages.append(100 * float(np.mean(difference < 0.5 / 255)))
        if index in sheet_indices:
            sheet_rows.append(np.hstack([frame, result]))
    write_image(shot_directory / "sheet.png", np.vstack(sheet_rows))
    return {"left": float(np.mean(percentages)), "left_worst": max(percentages)} | cost


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("job", choices=["remove", "segment", "real"])
    parser.add_argument("names", nargs="*", help="shots, kinds of shot or clips (default: all)")
    parser.add_argument("--options", default="", help="extra options for the product")
    parser.add_argument("--prompt", choices=["mask", "outline", "stroke"], default="mask")
    parser.add_argument("--middle", action="store_true", help="prompt mid-shot, not on frame one")
    parser.add_argument(
        "--oracle", action="store_true", help="give the true matte of effects, not a box"
    )
    parser.add_argument("--program", default="cleanplate")
    parser.add_argument("--recipes", type=Path, default=Path(shots.__file__).with_suffix(".json"))
    parser.add_argument("--footage", type=Path, required=True, help="a directory of clips")
    parser.add_argument(
        "--work", type=Path, default=Path(tempfile.gettempdir()) / "cleanplate-bench"
    )
    parser.add_argument("--no-baseline", action="store_true")
    parser.add_argument("--no-product", action="store_true")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args = parser.parse_intermixed_args()

    rows: dict[str, Row] = {}
    groups: dict[str, list[Row]] = {}
    if args.job == "remove":
        for name, shot_spec in json.loads(args.recipes.read_text()).items():
            if not args.names or {name, shot_spec["kind"]} & set(args.names):
                rows[name] = run_removal(name, shot_spec, args)
                groups.setdefault(shot_spec["kind"], []).append(rows[name])
                print_row(name, rows[name])
    else:
        run_clip = run_real_removal if args.job == "real" else run_segmentation
        for name in args.names or [clip.name for clip in list_clips(args.footage)]:
            rows[name] = run_clip(name, args)
            groups.setdefault("real" if args.job == "real" else args.prompt, []).append(rows[name])
            print_row(name, rows[name])
    if not rows:
        parser.error(f"nothing is named {' or '.join(args.names)}")
    for group, members in groups.items():
        rows[f"mean {group}"] = {
            key: float(np.mean([row[key] for row in members])) for key in members[0]
        }
        print_row(f"mean {group}", rows[f"mean {group}"])
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
