"""The three edge modes, and plates that are large, linear, log or anamorphic."""

import cv2
import numpy as np
import PyOpenColorIO as ocio
import pytest
from segment_shots import (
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

from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.segment.keyframes.outline import select_superpixels
from cleanplate.engine.segment.mask_ops import compute_distance

BACKGROUND = create_background()


def draw_blurred_disc(x, length):
    return np.mean([draw_disc(x + t) for t in np.linspace(-length / 2, length / 2, 17)], axis=0)


@pytest.mark.parametrize("shutter", [0.5, 1])
def test_cover_and_soft_include_motion_blur_and_nothing_else(shutter, tmp_path):
    alphas = [draw_blurred_disc(60 + 24 * index, 24 * shutter) for index in range(5)]
    frames = [composite_layers(BACKGROUND, (alpha, YELLOW)) for alpha in alphas]
    prompts = [create_outline("a", 0, 60, radius=36)]
    cover_mattes = render_mattes(create_node(frames, prompts, tmp_path, edge="cover"), "a")
    soft_mattes = render_mattes(create_node(frames, prompts, tmp_path, edge="soft"), "a")
    for alpha, cover, soft in zip(alphas, cover_mattes, soft_mattes, strict=True):
        assert cover[alpha > 0].mean() > 0.995
        dilated = (
            compute_distance(alpha > 0.5) <= compute_distance(alpha > 0.5)[alpha > 0].max() + 2
        )
        assert cover.sum() < dilated.sum()
        assert np.abs(soft - alpha)[(alpha > 0) & (alpha < 1)].mean() < 0.08


def test_cover_stays_close_to_a_fast_object_that_is_sharp(tmp_path):
    ground_truths = [draw_disc(60 + 24 * index) for index in range(4)]
    frames = [
        composite_layers(BACKGROUND, (ground_truth, YELLOW)) for ground_truth in ground_truths
    ]
    cover_mattes = render_mattes(
        create_node(frames, [create_outline("a", 0, 60)], tmp_path, edge="cover"), "a"
    )
    for ground_truth, cover in zip(ground_truths, cover_mattes, strict=True):
        assert cover[ground_truth].all()
        assert compute_distance(ground_truth)[cover > 0].max() < 6


def test_the_edge_of_a_large_plate_has_full_resolution(tmp_path):
    """The teeth are finer than the model's cells."""
    shape = 1440, 2560
    rows, columns = np.indices(shape, np.float32)
    angle, radius = np.arctan2(rows - 720, columns - 1280), np.hypot(rows - 720, columns - 1280)
    ground_truth = radius < 500 + 5 * np.sin(90 * angle)
    frame = composite_layers(create_background(shape), (ground_truth, RED))
    matte = create_node([frame], [create_outline("a", 0, 1280, 720, 600)], tmp_path).render_frame(0)
    assert ((matte > 0) != ground_truth).sum() < 0.1 * (ground_truth != (radius < 500)).sum()


def test_edges_do_not_jitter_in_grain(tmp_path):
    rng, still = (
        np.random.default_rng(0),
        composite_layers(BACKGROUND, (draw_disc(100), (150, 110, 90))),
    )
    frames = [(still + rng.normal(0, 5, still.shape)).clip(0, 255).astype("u1") for _ in range(8)]
    actual = np.array(
        render_mattes(create_node(frames, [create_outline("a", 0, 100)], tmp_path), "a")
    )
    perimeter = 2 * np.pi * 20
    assert np.abs(np.diff(actual[1:], axis=0)).sum(axis=(1, 2)).mean() < 0.1 * perimeter


def encode_image(image, space, gain=1):
    config = ocio.Config.CreateFromFile("ocio://studio-config-latest")
    values = np.float32(image / 255)
    config.getProcessor("srgb_tx", "lin_rec709").getDefaultCPUProcessor().applyRGB(values)
    values *= gain
    config.getProcessor("lin_rec709", space).getDefaultCPUProcessor().applyRGB(values)
    return values


@pytest.mark.parametrize("space", ["srgb_tx", "lin_rec709", "ACEScg", "ACEScct", "arri_logc4"])
def test_the_model_input_is_the_same_in_any_encoding(space):
    image = composite_layers(BACKGROUND, (draw_disc(100), RED))
    plate, view = encode_image(image, space), DisplayTransform(space)
    assert np.abs(view(plate, view.is_display_referred(plate)).astype(int) - image).max() <= 1


@pytest.mark.parametrize("gain", [0.01, 40])
def test_a_linear_plate_tracks_at_any_exposure_despite_invalid_pixels(gain, tmp_path):
    ground_truths = [draw_disc(60 + 6 * index) for index in range(3)]
    frames = [
        encode_image(composite_layers(BACKGROUND, (ground_truth, RED)), "lin_rec709", gain)
        for ground_truth in ground_truths
    ]
    for frame in frames:
        frame[50, 40], frame[95, 90], frame[48, 88] = np.nan, np.inf, -5
    node = create_node(
        [frame.astype(np.float16) for frame in frames], [create_outline("a", 0, 60)], tmp_path
    )
    assert compute_iou(node.render_frame(2), ground_truths[2]) > 0.93


def test_a_grey_anamorphic_plate_is_tracked(tmp_path):
    ground_truths = [draw_disc(60 + 6 * index)[:, ::2] for index in range(3)]
    frames = [
        composite_layers(BACKGROUND[:, ::2], (ground_truth, (250, 250, 250)))[..., 1:2]
        for ground_truth in ground_truths
    ]
    node = create_node(
        frames, [create_key_mask("a", 0, ground_truths[0])], tmp_path, pixel_aspect=2.0
    )
    assert compute_iou(node.render_frame(2), ground_truths[2]) > 0.9


def test_superpixels_are_selected_when_the_region_covers_four_fifths_of_them():
    image = np.full((256, 256, 3), 100, np.uint8)
    image[64:128, 40:120], image[144:208, 40:120] = RED, YELLOW
    region = np.zeros((64, 64), bool)
    region[12:34, 6:28], region[34:56, 6:22] = True, True  # nine tenths of red, six of yellow
    selected = cv2.resize(select_superpixels(image, region), (256, 256)) > 0
    assert compute_iou(selected, (image == RED).all(axis=2)) > 0.85
