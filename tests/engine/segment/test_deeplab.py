"""The deeplab tracker: training, saved models and the linking of candidates."""

import itertools
import shutil
import subprocess
import sys
import sysconfig

import cv2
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
    draw_disc,
    render_mattes,
)

from cleanplate.engine.segment.prompts import Stroke
from cleanplate.engine.segment.trackers.deeplab import training
from cleanplate.engine.segment.trackers.deeplab.linking import link_candidates
from cleanplate.errors import CleanplateError
from cleanplate.onnx_models.deeplab.model import TrainedModel
from cleanplate.onnx_models.runtime.graph import Graph


def build_colour_model():
    """Return a model, built without torch, that classifies red pixels as the object."""
    graph = Graph()
    image = graph.add_input("image", "rows", "columns", 3, dtype=np.uint8)
    planes = graph.add_op(
        "Cast", graph.add_transpose(graph.add_op("Unsqueeze", image, [0]), 0, 3, 1, 2), to=1
    )
    pooled = graph.add_op("AveragePool", planes, kernel_shape=[4, 4], strides=[4, 4])
    backbone = graph.serialize_model(dict.fromkeys(("fine", "deep", "deepest"), pooled))
    graph = Graph()
    fine, *_ = (
        graph.add_input(name, 1, "c" + name, "r", "w")
        for name in ("fine", "deep", "deepest", "rough")
    )
    kernel = np.array([[0, 0, 0], [0, 0, 0], [0.1, -0.1, 0]])[..., None, None]
    scores = graph.add_op("Conv", fine, kernel, np.array([0.0, -9, -6.5]))
    return TrainedModel(
        ["ball"],
        192,
        backbone,
        graph.serialize_model({"classes": graph.add_op("Softmax", scores, axis=1)}),
    )


def test_a_saved_model_finds_its_object_with_no_prompts_and_no_torch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    model_path = tmp_path / "ball.deeplab"
    model_path.write_bytes(build_colour_model().to_bytes())
    ground_truths = [draw_disc(60 + 6 * index) & (index not in (4, 5)) for index in range(10)]
    frames = [
        composite_layers(create_background(), (ground_truth, RED), (draw_disc(200), BLUE))
        for ground_truth in ground_truths
    ]
    node = create_node(frames, [], tmp_path / "cache", model="deeplab", trained=str(model_path))
    assert node.object_names == ["ball"]
    assert min(map(compute_iou, render_mattes(node, "ball"), ground_truths)) > 0.9


def test_propagation_distinguishes_the_prompted_object_from_an_identical_one(tmp_path):
    model_path = tmp_path / "ball.deeplab"
    model_path.write_bytes(build_colour_model().to_bytes())
    ground_truths = [draw_disc(60 + 6 * index) for index in range(10)]
    frames = [
        composite_layers(create_background(), (ground_truth | draw_disc(200, radius=24), RED))
        for ground_truth in ground_truths
    ]
    node = create_node(
        frames,
        [create_key_mask("ball", 4, ground_truths[4])],
        tmp_path,
        model="deeplab",
        trained=str(model_path),
    )
    assert min(map(compute_iou, render_mattes(node, "ball"), ground_truths)) > 0.9


def test_a_model_trained_on_one_shot_tracks_it_and_another(tmp_path):

    def create_shot(seed, start):
        ground_truths = [draw_disc(start + 7 * index) for index in range(6)]
        background = composite_layers(create_background(seed=seed), (draw_disc(210, 40), BLUE))
        return [
            composite_layers(background, (ground_truth, YELLOW)) for ground_truth in ground_truths
        ], ground_truths

    controls = {"model": "deeplab", "trained": str(tmp_path / "ball.deeplab")}
    frames, ground_truths = create_shot(0, 60)
    node = create_node(
        frames, [create_key_mask("ball", 0, ground_truths[0])], tmp_path / "one", **controls
    )
    assert min(map(compute_iou, render_mattes(node, "ball"), ground_truths)) > 0.85
    frames, ground_truths = create_shot(1, 110)
    assert (
        min(
            map(
                compute_iou,
                render_mattes(create_node(frames, [], tmp_path, **controls), "ball"),
                ground_truths,
            )
        )
        > 0.85
    )


def test_a_correction_continues_the_training_and_gives_the_model_of_a_cold_run(
    tmp_path, monkeypatch
):
    preset, step_counts = training.TrainingParameters(8, 8, batch_size=2), []
    monkeypatch.setitem(training.TRAINING_PRESETS, "draft", preset)
    train_model = training._train_model
    monkeypatch.setattr(
        training, "_train_model", lambda *a: step_counts.append(a[3].step_count) or train_model(*a)
    )
    discs = [draw_disc(60 + 7 * index) for index in range(2)]
    frames = [composite_layers(create_background(), (disc, YELLOW)) for disc in discs]
    y, x = np.argwhere(discs[1]).mean(axis=0).tolist()
    prompts = [create_key_mask("ball", 0, discs[0]), Stroke("ball", 1, "add", ((x, y),))]

    def train_file(name, prompt_count, cache_name):
        controls = {"model": "deeplab", "trained": str(tmp_path / name), "effects": "off"}
        create_node(frames, prompts[:prompt_count], tmp_path / cache_name, **controls).get_solve()
        return (tmp_path / name).read_bytes()

    initial, continued = train_file("initial", 1, "warm"), train_file("continued", 2, "warm")
    assert step_counts == [8, 2]
    assert initial != continued == train_file("uncached", 2, "cold")


@pytest.mark.parametrize(
    ("content", "model", "message"),
    [
        (b"not a model", "deeplab", "not a trained model"),
        (build_colour_model().to_bytes()[:-40], "deeplab", "not a trained model"),
        (build_colour_model().to_bytes(), "deeplab", "trained on ball but not boom"),
        (build_colour_model().to_bytes(), "sam2", "only deeplab has a trained model"),
        (None, "deeplab", "needs torch"),
    ],
    ids=["other file", "truncated", "other object", "other model", "no torch"],
)
def test_an_unusable_model_raises_an_error_that_names_the_cause(
    content, model, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "find_spec", lambda name: None)
    model_path, frames = (
        tmp_path / "ball.deeplab",
        [composite_layers(create_background(), (draw_disc(60), RED))],
    )
    if content:
        model_path.write_bytes(content)
    with pytest.raises(CleanplateError, match=message):
        create_node(
            frames,
            [create_key_mask("boom", 0, draw_disc(60))],
            tmp_path,
            model=model,
            trained=str(model_path),
        ).get_solve()
    assert (model_path.read_bytes() if model_path.exists() else None) == content


@pytest.mark.parametrize("seed", range(10))
def test_linking_matches_an_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    counts = [1, *rng.integers(1, 5, 5)]
    tables = [rng.uniform(0.1, 2, shape) for shape in itertools.pairwise(counts)]

    def compute_path_cost(path):
        return sum(map(lambda table, step: table[step], tables, itertools.pairwise((0, *path))))

    assert tuple(link_candidates(tables)) == min(
        itertools.product(*map(range, counts[1:])), key=compute_path_cost
    )


def test_the_command_line_takes_a_saved_model_in_place_of_prompts(tmp_path):
    (tmp_path / "ball.deeplab").write_bytes(build_colour_model().to_bytes())
    for number in 1, 2:
        image = composite_layers(create_background(), (draw_disc(60 + 5 * number), RED))
        cv2.imwrite(str(tmp_path / f"plate.000{number}.png"), image[..., ::-1])
    command = "segment plate.####.png --model deeplab --trained ball.deeplab --edge tight --solve s"
    program = shutil.which("cleanplate", path=sysconfig.get_path("scripts"))
    for name in "first", "again":  # the second run renders from the saved solve
        arguments = [*command.split(), "-o", f"{name}.####.png"]
        subprocess.run([program, *arguments], cwd=tmp_path, check=True)
        assert (
            compute_iou(cv2.imread(str(tmp_path / f"{name}.0002.png"), 0) / 255, draw_disc(70))
            > 0.9
        )
