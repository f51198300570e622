"""Train the network on a shot's keyframes, or load it from the cache."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from cleanplate.engine.image.shot import Shot
from cleanplate.engine.segment.crops import Crop
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.logit_mask import LogitMask
from cleanplate.engine.segment.mask_ops import compute_mean_side
from cleanplate.engine.segment.trackers.deeplab import augmentation
from cleanplate.engine.storage.hashing import hash_array
from cleanplate.engine.storage.scratch import ScratchFile
from cleanplate.engine.storage.store import Record
from cleanplate.errors import CleanplateError
from cleanplate.onnx_models.deeplab import model as deeplab
from cleanplate.onnx_models.deeplab.model import TrainedModel
from cleanplate.onnx_models.runtime.registry import RESNET

KeyframeMasks = Mapping[int, Sequence[LogitMask]]  # every object's mask, by ascending keyframe
SIDE_STEP_PIXELS = 32  # the backbone takes multiples of this


class TrainingParameters(NamedTuple):
    """The amount and resolution of training."""

    sample_count: int
    step_count: int
    batch_size: int = 6
    object_side_pixels: int = 130  # frames are scaled to give the median object this mean side
    area_range_pixels: tuple[int, int] = 192 * 320, 352 * 640  # limits the scaled frames
    continued_fraction: float = 0.25  # of the samples and steps, for the phase with corrections


TRAINING_PRESETS = {
    "draft": TrainingParameters(48, 120),
    "normal": TrainingParameters(200, 500),
    "best": TrainingParameters(600, 2000),
}


def create_full_frame_crop(shot: Shot, height: int) -> Crop:
    """Return a crop of the entire canvas, with `height` rows and nearly square pixels."""
    width = height * shot.canvas.width * shot.pixel_aspect / shot.canvas.height
    step_count = int(np.clip(round(width / SIDE_STEP_PIXELS), 1, 128))
    return Crop(shot.canvas, (height, SIDE_STEP_PIXELS * step_count))


class _Checkpoint(NamedTuple):
    model: TrainedModel
    state: Record  # of the head, from which training can continue


def load_or_train(
    inputs: SegmentInputs, names: list[str], masks: KeyframeMasks, corrected_frames: Collection[int]
) -> TrainedModel:
    """Return a model of the objects `names`, trained on `masks` unless it is cached.

    It is trained without `corrected_frames` first, and then briefly with them. So a correcting
    stroke costs only the second phase, and gives the same model whatever the cache holds.
    """
    preset = TRAINING_PRESETS[inputs.quality]
    initial = {frame: row for frame, row in masks.items() if frame not in corrected_frames}
    if all(mask.is_empty for row in initial.values() for mask in row):
        initial = dict(masks)
    checkpoint = _load_or_train_phase(inputs, names, initial, preset, None)
    if len(initial) < len(masks):
        brief = preset._replace(
            sample_count=math.ceil(preset.continued_fraction * preset.sample_count),
            step_count=math.ceil(preset.continued_fraction * preset.step_count),
        )
        checkpoint = _load_or_train_phase(inputs, names, masks, brief, checkpoint)
    return checkpoint.model


def _load_or_train_phase(
    inputs: SegmentInputs,
    names: list[str],
    masks: KeyframeMasks,
    preset: TrainingParameters,
    start: _Checkpoint | None,
) -> _Checkpoint:
    hashes = [[inputs.frame_hashes[n], [mask.content_hash for mask in masks[n]]] for n in masks]
    start_hash = start and hash_array(np.frombuffer(start.model.head, np.uint8))
    parameters = preset, augmentation.AUGMENTATION
    store = inputs.open_store("deeplab", RESNET.sha256, parameters, names, hashes, start_hash)
    if record := store.read_record("model"):
        archive = record.pop("archive").tobytes()
        return _Checkpoint(TrainedModel.from_bytes(archive, "the cached model"), record)
    if find_spec("torch") is None:
        raise CleanplateError(
            "training a deeplab model needs torch: install Cleanplate's train extra, "
            "or set trained to a model that was trained on another machine"
        )
    model, state = checkpoint = _train_model(inputs, names, masks, preset, start)
    store.write_record("model", state | {"archive": np.frombuffer(model.to_bytes(), np.uint8)})
    return checkpoint


def _train_model(
    inputs: SegmentInputs,
    names: list[str],
    masks: KeyframeMasks,
    preset: TrainingParameters,
    start: _Checkpoint | None,
) -> _Checkpoint:
    """Compute the backbone features of each synthetic sample once, and train the head on them."""
    from cleanplate.onnx_models.training.deeplab import Batch, train_head

    shot = inputs.sampler.shot
    height = start.model.image_height if start else _choose_height(shot, masks, preset)
    crop = create_full_frame_crop(shot, height)
    examples = [
        augmentation.create_example(
            inputs.sampler.read_image(frame, crop),
            np.array([mask.resample_logits(crop.window, crop.shape) > 0 for mask in masks[frame]]),
        )
        for frame in masks
    ]
    graph = start.model.backbone if start else deeplab.build_backbone_graph()
    backbone, samples = deeplab.Backbone(graph, inputs.runtime), ScratchFile()

    def store_sample(index: int) -> None:
        image, targets = augmentation.synthesise_sample(examples, np.random.default_rng(index))
        for part, array in enumerate((*backbone(image), targets[None])):
            samples[index, part] = array

    def iterate_batches() -> Iterator[Batch]:
        rng = np.random.default_rng(preset.sample_count)
        for _ in inputs.context.iterate_steps("Training", range(preset.step_count)):
            indices = rng.choice(preset.sample_count, preset.batch_size, replace=False).tolist()
            *features, targets = (
                np.concatenate([samples[i, p] for i in indices]) for p in range(4)
            )
            priors = [
                augmentation.perturb_masks(t[deeplab.FIRST_OBJECT_CLASS :], rng) for t in targets
            ]
            yield features, np.array(priors), targets

    inputs.context.run_parallel("Synthesising", store_sample, range(preset.sample_count))
    state = start.state if start else {}
    head, state = train_head(len(names), iterate_batches(), preset.step_count, state)
    return _Checkpoint(TrainedModel(names, height, graph, head), state)


def _choose_height(shot: Shot, masks: KeyframeMasks, preset: TrainingParameters) -> int:
    """Return the height in pixels to which frames are scaled for the network."""
    sides = [compute_mean_side(m.box) for row in masks.values() for m in row if not m.is_empty]
    area = shot.canvas.width * shot.canvas.height
    scaled_area = area * (preset.object_side_pixels / np.median(sides)) ** 2
    zoom = np.sqrt(np.clip(scaled_area, *preset.area_range_pixels) / area / shot.pixel_aspect)
    return SIDE_STEP_PIXELS * max(1, round(shot.canvas.height * zoom / SIDE_STEP_PIXELS))
