"""The tracker, with the real model, on shots whose mattes are known."""

import re
from dataclasses import replace

import numpy as np
import pytest
from segment_shots import (
    BLUE,
    RED,
    YELLOW,
    composite_layers,
    compute_iou,
    create_background,
    create_key_mask,
    create_node,
    create_outline,
    draw_disc,
    render_mattes,
)

from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.pipeline import read_shapes
from cleanplate.engine.segment.prompts import Box, Stroke
from cleanplate.engine.segment.trackers.sam2_state import select_candidate
from cleanplate.errors import CleanplateError
from cleanplate.onnx_models.sam2.model import MaskPrediction, Sam2

BACKGROUND = create_background()


def create_moving_disc(count, step=6, start=50):
    ground_truths = [draw_disc(start + step * index) for index in range(count)]
    return [
        composite_layers(BACKGROUND, (ground_truth, RED)) for ground_truth in ground_truths
    ], ground_truths


def compute_ious(node, name, ground_truths):
    return [
        compute_iou(matte, ground_truth)
        for matte, ground_truth in zip(render_mattes(node, name), ground_truths, strict=True)
    ]


@pytest.fixture
def encoded_shapes(monkeypatch):
    """Record the shape of each image that SAM 2 encodes."""
    shapes, encode = [], Sam2.encode_image
    monkeypatch.setattr(
        Sam2, "encode_image", lambda self, x: shapes.append(x.shape) or encode(self, x)
    )
    return shapes


@pytest.mark.parametrize(
    "prompt",
    [
        create_outline("a", 2, 64, 70),
        Box("a", 2, 38, 48, 48, 48),
        Stroke("a", 2, "add", ((62, 72),)),
        Stroke("a", 2, "add", ((52, 66), (72, 78))),
        create_key_mask("a", 2, draw_disc(64, 70, 27)),
        create_key_mask("a", 2, draw_disc(62, 72, 16)),
    ],
    ids=["outline", "box", "point", "stroke", "loose mask", "undersized mask"],
)
def test_any_prompt_is_tracked_both_ways(prompt, tmp_path):
    frames, ground_truths = create_moving_disc(5)
    assert min(compute_ious(create_node(frames, [prompt], tmp_path), "a", ground_truths)) > 0.93


def test_an_exact_mask_is_kept_to_the_pixel(tmp_path):
    ground_truth = draw_disc(100)
    ground_truth[70:72, 100:150] = True
    node = create_node(
        [composite_layers(BACKGROUND, (ground_truth, RED))],
        [create_key_mask("a", 0, ground_truth)],
        tmp_path,
    )
    assert np.array_equal(node.render_frame(0), ground_truth)


def test_a_disc_is_empty_behind_a_bar_and_found_again(tmp_path):
    bar = np.zeros(BACKGROUND.shape[:2], bool)
    bar[:, 72:192] = True
    ground_truths = [draw_disc(44 + 8 * index) & ~bar for index in range(23)]
    frames = [
        composite_layers(BACKGROUND, (ground_truth, RED), (bar, (60, 55, 50)))
        for ground_truth in ground_truths
    ]
    actual = render_mattes(create_node(frames, [create_outline("a", 0, 44)], tmp_path), "a")
    occluded = [
        matte
        for matte, ground_truth in zip(actual, ground_truths, strict=True)
        if not ground_truth.any()
    ]
    assert len(occluded) >= 10
    assert not np.any(occluded)
    assert min(compute_iou(actual[index], ground_truths[index]) for index in (-3, -2, -1)) > 0.9


def test_a_disc_that_leaves_the_frame_is_found_where_it_comes_back(tmp_path):
    ground_truths = [
        draw_disc(x) for x in (210, 230, 250, 300, 300, 300, 300, 0, 20, 40, 60, 80, 100)
    ]
    frames = [composite_layers(BACKGROUND, (ground_truth, RED)) for ground_truth in ground_truths]
    actual = compute_ious(
        create_node(frames, [create_outline("a", 0, 210)], tmp_path), "a", ground_truths
    )
    assert min(actual[3:7]) == 1
    assert min(actual[7:]) > 0.85


@pytest.mark.parametrize("y_offset", [0, 14])
def test_identical_objects_that_cross_keep_their_identities(y_offset, tmp_path):
    front = [draw_disc(48 + 8 * index) for index in range(21)]
    back = [draw_disc(208 - 8 * index, 72 + y_offset) & ~front[index] for index in range(21)]
    borders = [mask & ~draw_disc(48 + 8 * index, radius=18) for index, mask in enumerate(front)]
    borders = [
        border | (back[i] & ~draw_disc(208 - 8 * i, 72 + y_offset, 18))
        for i, border in enumerate(borders)
    ]
    frames = [
        composite_layers(BACKGROUND, (first | second, RED), (border, (120, 25, 20)))
        for first, second, border in zip(front, back, borders, strict=True)
    ]
    node = create_node(
        frames,
        [create_outline("back", 0, 208, 72 + y_offset), create_outline("front", 0, 48)],
        tmp_path,
    )
    assert min(compute_ious(node, "front", front)[-6:]) > 0.9
    assert min(compute_ious(node, "back", back)[-6:]) > 0.9


def create_disc_with_trailer(count):
    discs = [draw_disc(60 + 4 * index) for index in range(count)]
    trailers = [draw_disc(90 + 4 * index, radius=13) & ~discs[index] for index in range(count)]
    layers = zip(discs, trailers, strict=True)
    return [composite_layers(BACKGROUND, (a, RED), (b, BLUE)) for a, b in layers], discs, trailers


@pytest.mark.parametrize("kind", ["add", "subtract"])
def test_a_correction_propagates_in_both_directions(kind, tmp_path):
    frames, discs, trailers = create_disc_with_trailer(10)
    unions = [disc | trailer for disc, trailer in zip(discs, trailers, strict=True)]
    before, after = (discs, unions) if kind == "add" else (unions, discs)
    prompts = [create_key_mask("a", 0, before[0]), Stroke("a", 5, kind, ((112, 67), (113, 77)))]
    actual = compute_ious(create_node(frames, prompts, tmp_path), "a", after)
    assert min(actual[3:]) > 0.9


def test_a_correction_recomputes_only_the_spans_beside_it(tmp_path, encoded_shapes):
    frames, discs, _ = create_disc_with_trailer(25)
    keys = [create_key_mask("a", frame, discs[frame]) for frame in (0, 4, 24)]
    first = render_mattes(create_node(frames, keys, tmp_path), "a")
    initial_count = len(encoded_shapes)
    encoded_shapes.clear()
    corrected = create_node(frames, [*keys, Stroke("a", 2, "add", ((101, 72),))], tmp_path)
    preview = corrected.preview_mattes(2)["a"]
    assert len(encoded_shapes) == 1
    second = render_mattes(corrected, "a")
    assert len(encoded_shapes) < initial_count / 2
    assert np.array_equal(first[5:], second[5:])
    assert np.array_equal(preview, second[2])
    assert preview[72, 105] == 1


def test_adding_or_removing_an_object_does_not_affect_another(tmp_path, encoded_shapes):
    frames, ground_truths = create_moving_disc(5)
    frames = [composite_layers(frame, (draw_disc(200, 50), YELLOW)) for frame in frames]
    expected = render_mattes(create_node(frames, [create_outline("a", 0, 50)], tmp_path), "a")
    node = create_node(
        frames, [create_outline("a", 0, 50), create_outline("b", 3, 200, 50)], tmp_path, objects="b"
    )
    assert min(compute_ious(node, "b", [draw_disc(200, 50)] * 5)) > 0.93
    assert (
        compute_iou(
            node.build_removal_mattes({}, False)["keep"].read_window(1, node.shot.canvas),
            ground_truths[1],
        )
        > 0.93
    )
    encoded_shapes.clear()
    assert np.array_equal(
        render_mattes(create_node(frames, [create_outline("a", 0, 50)], tmp_path), "a"), expected
    )
    assert not encoded_shapes


def test_nothing_is_tracked_across_a_cut(tmp_path):
    frames, ground_truths = create_moving_disc(6)
    actual = render_mattes(
        create_node(frames, [create_outline("a", 0, 50)], tmp_path, cuts="3"), "a"
    )
    assert compute_iou(actual[2], ground_truths[2]) > 0.93
    assert not np.any(actual[3:])


@pytest.mark.parametrize(
    ("cuts", "keyframes", "expected"),
    [
        ("12", {"a": [10]}, [("a", "12-15")]),
        ("11,12,14", {"a": [13]}, [("a", "10-11, 14-15")]),
        ("12", {"a": [10, 12], "b": [15]}, [("b", "10-11")]),
        ("none", {"a": [10]}, []),
    ],
)
def test_subshots_without_a_prompt_are_reported_even_from_the_cache(
    cuts, keyframes, expected, tmp_path, encoded_shapes
):
    frames, mask = create_moving_disc(6, step=0)[0], draw_disc(50)
    prompts = [create_key_mask(name, n, mask) for name in keyframes for n in keyframes[name]]
    for _ in "computed", "cached":
        messages = []
        encoded_shapes.clear()
        options = {"first_frame": 10, "cuts": cuts, "report_message": messages.append}
        create_node(frames, prompts, tmp_path, **options).get_solve()
        pattern = r"(\w+) has no prompt in frames (.*), and"
        assert re.findall(pattern, "\n".join(messages)) == expected
    assert not encoded_shapes


def test_an_empty_key_mask_marks_the_object_as_absent_from_a_subshot(tmp_path):
    frames, ground_truths = create_moving_disc(2)
    prompts = [create_key_mask("a", 0, ground_truths[0]), create_key_mask("a", 1, draw_disc(900))]
    messages = []
    node = create_node(frames, prompts, tmp_path, cuts="1", report_message=messages.append)
    assert [matte.any() for matte in render_mattes(node, "a")] == [True, False]
    assert not any("no prompt" in message for message in messages)


def test_metadata_has_the_stored_keys_and_is_validated(tmp_path):
    frames, ground_truths = create_moving_disc(2)
    prompts = [create_key_mask("a", 0, ground_truths[0])]
    solve = create_node(frames, prompts, tmp_path, cuts="1").get_solve()
    controls = {"model": "sam2", "trained": "", "flow": "auto", "quality": "draft"}
    contents = {"colorspace": "", "cuts": [1], "objects": ["a"], "effects": {"a": []}}
    assert solve.metadata == controls | contents
    with pytest.raises(CleanplateError, match=r"is damaged .*objects"):
        read_shapes(replace(solve, metadata=solve.metadata | {"objects": "a"}), 0)


def test_threads_numbering_and_a_damaged_cache_change_no_bit(tmp_path):
    frames, _ = create_moving_disc(8)
    expected = render_mattes(
        create_node(frames, [create_outline("a", 2, 62)], tmp_path / "one", edge="soft"), "a"
    )
    prompts, controls = (
        [create_outline("a", 1003, 62)],
        {"first_frame": 1001, "threads": 3, "edge": "soft"},
    )
    assert np.array_equal(
        render_mattes(create_node(frames, prompts, tmp_path / "two", **controls), "a"), expected
    )
    for record in sorted((tmp_path / "two").glob("*/*.npz"))[::2]:
        record.write_bytes(b"truncated")
    assert np.array_equal(
        render_mattes(create_node(frames, prompts, tmp_path / "two", **controls), "a"), expected
    )


def test_a_saved_solve_needs_no_prompts_and_no_model(tmp_path, encoded_shapes):
    frames, _ = create_moving_disc(3)
    solve = str(tmp_path / "solve")
    expected = render_mattes(
        create_node(frames, [create_outline("a", 0, 50)], tmp_path / "one", solve=solve), "a"
    )
    encoded_shapes.clear()
    saved_node = create_node(frames, [], tmp_path / "two", solve=solve)
    assert saved_node.object_names == ["a"]
    assert np.array_equal(render_mattes(saved_node, "a"), expected)
    assert not encoded_shapes


@pytest.mark.parametrize(
    ("prompts", "controls", "message"),
    [
        ([], {}, "nothing is marked"),
        ([create_outline("a", 7, 50)], {}, "frame 7, which is outside the shot"),
        ([create_outline("a", 0, 5000)], {}, "outside the 256x144 image"),
        ([Stroke("a", 0, "subtract", ((5, 5),))], {}, "only subtract strokes"),
        ([create_key_mask("a", 0, draw_disc(900))], {}, "nothing is marked as a"),
        ([create_outline("a", 0, 50)], {"objects": "b"}, "no object is named b: use a"),
        ([create_outline("a", 0, 50)], {"colorspace": "mauve"}, "no colour space named 'mauve'"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(prompts, controls, message, tmp_path):
    with pytest.raises(CleanplateError, match=message):
        create_node(create_moving_disc(2)[0], prompts, tmp_path, **controls).get_solve()


def test_subtracting_all_of_a_false_positive_clears_it_back_to_where_it_began(tmp_path):
    ground_truths = [draw_disc(100) & (index < 3) for index in range(12)]
    frames = [
        composite_layers(BACKGROUND, (ground_truths[i] | (draw_disc(110) & (i > 5)), RED))
        for i in range(12)
    ]
    prompts = [create_outline("a", 0, 100), Stroke("a", 9, "subtract", ((98, 72), (122, 72)))]
    assert min(compute_ious(create_node(frames, prompts, tmp_path), "a", ground_truths)) > 0.9


@pytest.mark.parametrize("seed", range(8))
def test_random_prompts_on_degenerate_plates_give_mattes_or_an_error(seed, tmp_path):
    rng = np.random.default_rng(seed)
    shape = [(1, 1), (3, 200), (9, 7), (40, 48), (150, 30)][seed % 5]
    frames = [
        composite_layers(create_background(shape, seed), (draw_disc(4 * i, 3, 9, shape), RED))
        for i in range(4)
    ]
    prompts = [create_key_mask("a", 0, rng.random(shape) < 0.3)] if seed % 3 == 0 else []
    for kind in ("outline", "add", "subtract")[seed % 2 :]:
        points = rng.uniform(-0.3, 1.3, (rng.integers(3, 7), 2)) * shape[::-1]
        frame = int(rng.integers(4))
        prompts.append(Stroke("a", frame, kind, tuple(points.tolist()), rng.choice([0, 3, 90.0])))
    prompts.append(Box("b", 2, *rng.uniform(0, 1, 4) * (shape[::-1] * 2)))
    node = create_node(frames, prompts, tmp_path, edge=("cover", "soft", "tight")[seed % 3])
    try:
        actual = np.array([node.render_frame(frame) for frame in range(4)])
    except CleanplateError as error:
        assert re.search("outside the|nothing is marked|only subtract", str(error))
    else:
        assert actual.shape == (4, *shape) and actual.dtype == np.float32
        assert ((actual >= 0) & (actual <= 1)).all()


@pytest.mark.parametrize(
    ("widths", "quality", "expected"),
    [
        ((21, 12, 7), (0.7, 0.82, 0.71), 1),  # a part ranks above the entire object
        ((20, 12, 7), (0.3, 0.9, 0.7), 2),  # the object is being occluded
        ((40, 12, 7), (0.8, 0.9, 0.7), 2),  # the largest mask includes the occluder
        ((22, 19, 7), (0.8, 0.85, 0.7), 2),
    ],
)
def test_a_part_does_not_replace_an_object_that_is_still_visible(widths, quality, expected):
    logits = np.float32([np.where(np.indices((10, 50))[1] < w, 8, -8) for w in (0, *widths)])
    prediction = MaskPrediction(logits, np.array([0, *quality]), np.zeros((4, 256)), 1)
    assert select_candidate(prediction, Window(0, 0, 200, 40), 80 * 40) == expected
