"""Run SAM 2: encode an image, attend to memories, decode masks and encode new memories.

The model is stateless. The tracker owns the memory bank and chooses the crops.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from cleanplate.onnx_models.arrays import Array, Image
from cleanplate.onnx_models.runtime.session import DeviceTensor, Runtime, Session
from cleanplate.onnx_models.sam2 import build

Click = tuple[float, float, int]  # x and y in the image's pixels, and one of these labels
BACKGROUND_LABEL, FOREGROUND_LABEL, TOP_LEFT_LABEL, BOTTOM_RIGHT_LABEL = range(4)

TOKEN_SIDE_PIXELS = 16
SIDE_STEP_PIXELS = 32  # an image's height and width are multiples of this
POINTER_SPAN_FRAMES = 15  # the greatest pointer age in training
TRAINED_WINDOW_TOKENS = 14  # the side of the third stage's attention window in training


@dataclass(frozen=True)
class ImageFeatures:
    """The image encoder's feature maps. Only the decoder reads the two finest."""

    stride_4: DeviceTensor  # (height / 4, width / 4, 32)
    stride_8: DeviceTensor  # (height / 8, width / 8, 64)
    stride_16: Array  # (rows, columns, 256): one token for each cell


@dataclass(frozen=True)
class MaskPrediction:
    """Four candidate masks for one prompt. Index 0 is for unambiguous prompts."""

    logits: Array  # (4, height / 4, width / 4): positive inside the mask
    predicted_ious: Array  # (4,): 0 to 1
    pointers: Array  # (4, 256): each candidate's object embedding
    presence_logit: float  # positive if the object is in the image

    @property
    def best_index(self) -> int:
        """The candidate among 1 to 3 with the highest predicted IoU."""
        return 1 + int(self.predicted_ious[1:].argmax())


@dataclass(frozen=True)
class Memory:
    """The tokens that encode one image and its object mask."""

    tokens: Array  # (count, 64)
    keys: Array  # (count, 64): `tokens` plus their position encoding
    rotary_cos: Array  # (count, 128)
    rotary_sin: Array


class Sam2:
    """SAM 2.1 tiny's sessions on one runtime. `quantized` selects the int8 graphs."""

    def __init__(self, runtime: Runtime, quantized: bool) -> None:
        directory = build.prepare_graphs()
        probe = runtime.open_session(build.get_graph_path(directory, "total", quantized))
        saturates = bool(probe.run_graph({"numbers": np.ones((16, 64), np.float32)})[0].min() < 63)

        def open_graph(name: str) -> Session:
            return runtime.open_session(build.get_graph_path(directory, name, quantized), saturates)

        self._image_encoder, self._mask_decoder = open_graph("encoder"), open_graph("decoder")
        self._memory_encoder, self._memory_attention = open_graph("memorise"), open_graph("recall")
        self._mask_prompt_encoder = open_graph("hint")
        with np.load(directory / build.TABLES_FILE_NAME) as tables:
            self._tables: dict[str, Array] = dict(tables)
        self._get_backbone_position = lru_cache(4)(self._compute_backbone_position)
        self._get_decoder_position = lru_cache(4)(self._compute_decoder_position)

    def encode_image(self, image: Image) -> ImageFeatures:
        """Encode uint8 sRGB (height, width, 3), whose sides are multiples of SIDE_STEP_PIXELS."""
        height, width = image.shape[:2]
        window = [_choose_window_side(side // TOKEN_SIDE_PIXELS) for side in (height, width)]
        position = self._get_backbone_position(height // 4, width // 4)
        inputs = {"image": image, "position": position, "window": np.array(window, np.int64)}
        (stride_4, stride_8), (stride_16,) = self._image_encoder.run_bound(inputs, 2)
        return ImageFeatures(stride_4, stride_8, stride_16)

    def attend_memory(
        self,
        features: ImageFeatures,
        memories: Sequence[tuple[int, Memory]],
        pointers: Sequence[tuple[int, Array]],
    ) -> Array:
        """Return the stride-16 features (rows, columns, 256), conditioned on the object.

        `memories` and `pointers` hold (age, value) pairs. A memory's age is 1 to 6, or 0 for a
        keyframe; a pointer's is in frames, up to POINTER_SPAN_FRAMES.
        """
        rows, columns = features.stride_16.shape[:2]
        tables = self._tables
        angles = np.outer(
            [age / POINTER_SPAN_FRAMES for age, _ in pointers], _compute_frequencies(128)
        )
        age_encodings = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
        age_encodings = (
            np.einsum("pi,io->po", age_encodings, tables["pointer_time"])
            + tables["pointer_time_bias"]
        )
        pointer_tokens = np.concatenate([pointer for _, pointer in pointers]).reshape(-1, 64)
        zeros = np.zeros((len(pointer_tokens), 128), np.float32)
        memory_keys = [memory.keys + tables["ages"][age - 1] for age, memory in memories]
        cos, sin = _compute_rotary_encoding(rows, columns)
        tokens = features.stride_16.reshape(-1, 256) + 0.1 * _compute_sine_position(
            rows, columns, 256
        )
        inputs = {
            "tokens": tokens[None],
            "cos": cos,
            "sin": sin,
            "memory": np.vstack([*(memory.tokens for _, memory in memories), pointer_tokens])[None],
            "placed": np.vstack([*memory_keys, pointer_tokens + age_encodings.repeat(4, axis=0)])[
                None
            ],
            "memory_cos": np.vstack([*(memory.rotary_cos for _, memory in memories), zeros + 1]),
            "memory_sin": np.vstack([*(memory.rotary_sin for _, memory in memories), zeros]),
        }
        (conditioned,) = self._memory_attention.run_graph(inputs)
        return conditioned.reshape(rows, columns, 256)

    def decode_masks(
        self,
        features: ImageFeatures,
        conditioned: Array | None = None,
        clicks: Sequence[Click] = (),
        mask_prompt: Array | None = None,
    ) -> MaskPrediction:
        """Return the candidate masks for any combination of prompts.

        `conditioned` is the result of `attend_memory`. `mask_prompt` is float32 logits
        (height / 4, width / 4).
        """
        tables = self._tables
        rows, columns = features.stride_16.shape[:2]
        tokens = features.stride_16 + tables["no_memory"] if conditioned is None else conditioned
        if mask_prompt is None:
            tokens = tokens + tables["no_mask"]
        else:
            tokens = tokens + self._mask_prompt_encoder.run_graph({"logits": mask_prompt})[0]
        prompts = tables["no_point"]
        if clicks:
            image_size = columns * TOKEN_SIDE_PIXELS, rows * TOKEN_SIDE_PIXELS
            prompts = self._encode_positions((np.array(clicks)[:, :2] + 0.5) / image_size)
            prompts = prompts + tables["labels"][[label for _, _, label in clicks]]
        inputs: dict[str, Array | DeviceTensor] = {
            "features": tokens,
            "grid": self._get_decoder_position(rows, columns),
            "fine": features.stride_4,
            "middle": features.stride_8,
            "prompts": np.vstack([prompts, tables["no_point"]])[None],
        }
        masks, ious, pointers, presence = self._mask_decoder.run_bound(inputs)[1]
        return MaskPrediction(masks, ious[0], pointers, presence.item())

    def compute_pointer(self, features: ImageFeatures, mask: Array) -> Array:
        """Return the object pointer (256,) of a known float32 `mask` (height, width), 0 to 1."""
        cells = mask.reshape(len(mask) // 4, 4, -1, 4)
        logits = np.einsum("aibj,ij->ab", cells, self._tables["mask_kernel"])
        logits = logits + self._tables["mask_bias"]
        prediction = self.decode_masks(features, features.stride_16, (), logits)
        return np.asarray(prediction.pointers[prediction.best_index])

    def encode_memory(
        self, features: ImageFeatures, mask: Array, token_mask: Array | None = None
    ) -> Memory:
        """Return the memory of a float32 `mask` (height, width), 0 to 1.

        `token_mask`, bool (rows, columns), selects the tokens to keep.
        """
        rows, columns = features.stride_16.shape[:2]
        inputs = {"features": features.stride_16, "mask": mask}
        tokens = self._memory_encoder.run_graph(inputs)[0].reshape(-1, 64)
        parts = (
            tokens,
            tokens + _compute_sine_position(rows, columns, 64),
            *_compute_rotary_encoding(rows, columns),
        )
        return Memory(*(part if token_mask is None else part[token_mask.ravel()] for part in parts))

    def _compute_backbone_position(self, rows: int, columns: int) -> Array:
        smooth = cv2.resize(
            self._tables["background"], (columns, rows), interpolation=cv2.INTER_CUBIC
        )
        return np.asarray(smooth + np.tile(self._tables["window"], (rows // 8, columns // 8, 1)))

    def _compute_decoder_position(self, rows: int, columns: int) -> Array:
        positions = (_list_token_positions(rows, columns) + 0.5) / (columns, rows)
        return self._encode_positions(positions).reshape(rows, columns, 256)

    def _encode_positions(self, positions: Array) -> Array:
        angles = 2 * np.pi * np.einsum("pi,io->po", 2 * positions - 1, self._tables["frequencies"])
        angles = angles.astype(np.float32)
        return np.hstack([np.sin(angles), np.cos(angles)])


@lru_cache(1)
def load_sam2(runtime: Runtime) -> Sam2:
    """Return the model, cached for the next job. On a CPU it is quantized to int8."""
    return Sam2(runtime, quantized=not runtime.is_gpu)


def _choose_window_side(token_count: int) -> int:
    """Return an even window side near the trained one that needs little padding."""
    window_count = max(1, round(token_count / TRAINED_WINDOW_TOKENS))
    return 2 * -(-token_count // (2 * window_count))


def _list_token_positions(rows: int, columns: int) -> Array:
    """Return the (x, y) of each token."""
    return np.indices((rows, columns))[::-1].reshape(2, -1).T


def _compute_frequencies(count: int) -> Array:
    return np.asarray(10000.0 ** (-2 * (np.arange(count) // 2) / count))


@lru_cache(8)
def _compute_sine_position(rows: int, columns: int, channels: int) -> Array:
    positions = (_list_token_positions(rows, columns) + 1) / (columns, rows) * 2 * np.pi
    angles = (
        positions[:, ::-1, None] * _compute_frequencies(channels // 2)
        + np.arange(channels // 2) % 2 * np.pi / 2
    )
    return np.asarray(np.sin(angles.astype(np.float32)).reshape(-1, channels))


@lru_cache(4)
def _compute_rotary_encoding(rows: int, columns: int) -> tuple[Array, Array]:
    """Return the rotary cosines and sines (tokens, 128), with one centre for every shape."""
    positions = (
        _list_token_positions(rows, columns) - (columns / 2, rows / 2) + TRAINED_WINDOW_TOKENS
    )
    angles = (
        (positions[..., None] * _compute_frequencies(128)[::2]).reshape(-1, 128).astype(np.float32)
    )
    return np.cos(angles), np.sin(angles)
