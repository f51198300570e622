"""A DeepLabv3+ trained on one shot: its file format, and inference without torch.

The backbone graph runs once for each frame, and the head graph once for each prior mask.
"""

import io
import zipfile
import zlib
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from cleanplate.errors import CleanplateError
from cleanplate.onnx_models.arrays import Array, Image
from cleanplate.onnx_models.runtime.graph import Graph, Layer, Value
from cleanplate.onnx_models.runtime.registry import RESNET
from cleanplate.onnx_models.runtime.session import Runtime
from cleanplate.onnx_models.runtime.weights import Weights, add_image_input

OUTPUT_STRIDE_PIXELS = 4  # of the prior masks and of the class probabilities
BACKGROUND_CLASS, BORDER_CLASS, FIRST_OBJECT_CLASS = range(3)  # class indices

# Stored names: the members of the ZIP archive, and the ONNX inputs of its two graphs.
FORMAT_VERSION = 1
MANIFEST_MEMBER, BACKBONE_MEMBER, HEAD_MEMBER = "model.json", "backbone.onnx", "head.onnx"
BACKBONE_INPUT_NAME = "image"
HEAD_INPUT_NAMES = "fine", "deep", "deepest", "rough"  # strides 4, 16 and 32; the prior masks


class _ManifestHeader(msgspec.Struct):
    format_version: int = msgspec.field(name="version")


class _Manifest(_ManifestHeader):
    object_names: Annotated[list[str], msgspec.Meta(min_length=1)] = msgspec.field(name="objects")
    image_height: Annotated[int, msgspec.Meta(gt=0, multiple_of=32)] = msgspec.field(name="height")


@dataclass(frozen=True)
class TrainedModel:
    """The content of a trained model file."""

    object_names: list[str]  # names, in class order from FIRST_OBJECT_CLASS
    image_height: int  # of the training images, in pixels; inference resizes frames to it
    backbone: bytes  # ONNX files
    head: bytes

    def to_bytes(self) -> bytes:
        """Return the file. Equal models give equal bytes, since members carry no timestamp."""
        manifest = msgspec.json.encode(
            _Manifest(FORMAT_VERSION, self.object_names, self.image_height)
        )
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(zipfile.ZipInfo(MANIFEST_MEMBER), manifest)
            archive.writestr(zipfile.ZipInfo(BACKBONE_MEMBER), self.backbone)
            archive.writestr(zipfile.ZipInfo(HEAD_MEMBER), self.head)
        return buffer.getvalue()

    @staticmethod
    def from_bytes(content: bytes, file_name: str) -> "TrainedModel":
        """Parse a file, or raise a CleanplateError that names `file_name`."""
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                text = archive.read(MANIFEST_MEMBER)
                if msgspec.json.decode(text, type=_ManifestHeader).format_version > FORMAT_VERSION:
                    raise CleanplateError(f"{file_name} is from a newer Cleanplate: upgrade")
                manifest = msgspec.json.decode(text, type=_Manifest)
                graphs = archive.read(BACKBONE_MEMBER), archive.read(HEAD_MEMBER)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
            raise CleanplateError(
                f"{file_name} is not a trained model, or is damaged ({error}): "
                "name a new file to train again"
            ) from None
        return TrainedModel(manifest.object_names, manifest.image_height, *graphs)


class Backbone:
    """The feature extractor of a `TrainedModel`."""

    def __init__(self, graph: bytes, runtime: Runtime) -> None:
        self._session = runtime.open_session(graph)

    def __call__(self, image: Image) -> list[Array]:
        """Return float16 NCHW features at strides 4, 16 and 32.

        `image` is uint8 sRGB (height, width, 3), with sides that are multiples of 32.
        """
        features = self._session.run_graph({BACKBONE_INPUT_NAME: image})
        return [feature_map.astype(np.float16) for feature_map in features]


class Head:
    """The classifier of a `TrainedModel`."""

    def __init__(self, graph: bytes, runtime: Runtime) -> None:
        self._session = runtime.open_session(graph)

    def __call__(self, features: list[Array], prior_masks: Array) -> Array:
        """Return the probabilities (classes, rows, columns) for the backbone's `features`.

        `prior_masks` (objects, rows, columns) is 1 inside an object, -1 outside and 0 if unknown.
        """
        tensors = (tensor.astype(np.float32) for tensor in (*features, prior_masks[None]))
        inputs = dict(zip(HEAD_INPUT_NAMES, tensors, strict=True))
        return np.asarray(self._session.run_graph(inputs)[0][0])


def build_backbone_graph() -> bytes:
    """Return timm's ImageNet ResNet-18 as an ONNX file, with its batch norms folded in."""
    from safetensors.numpy import load_file

    graph, weights = Graph(), Weights(load_file(RESNET.fetch_file()))

    def fold_batch_norm(layer: Weights, conv: str, norm: str) -> Layer:
        scale = layer[f"{norm}.weight"] / np.sqrt(layer[f"{norm}.running_var"] + 1e-5)
        kernel = layer[f"{conv}.weight"] * scale[:, None, None, None]
        return kernel, layer[f"{norm}.bias"] - layer[f"{norm}.running_mean"] * scale

    def add_convolution(x: Value, layer: Layer, stride: int = 1) -> Value:
        return graph.add_op(
            "Conv", x, *layer, strides=[stride] * 2, pads=[layer[0].shape[2] // 2] * 4
        )

    x = graph.add_op(
        "Relu",
        add_convolution(
            add_image_input(graph, BACKBONE_INPUT_NAME), fold_batch_norm(weights, "conv1", "bn1"), 2
        ),
    )
    x = graph.add_op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    stages = []
    for stage in range(1, 5):
        for index in range(2):
            block, downsample = weights / f"layer{stage}.{index}", stage > 1 and index == 0
            residual = graph.add_op(
                "Relu", add_convolution(x, fold_batch_norm(block, "conv1", "bn1"), 1 + downsample)
            )
            residual = add_convolution(residual, fold_batch_norm(block, "conv2", "bn2"))
            if downsample:
                x = add_convolution(x, fold_batch_norm(block, "downsample.0", "downsample.1"), 2)
            x = graph.add_op("Relu", graph.add_op("Add", x, residual))
        stages.append(x)
    return graph.serialize_model({"fine": stages[0], "deep": stages[2], "deepest": stages[3]})
