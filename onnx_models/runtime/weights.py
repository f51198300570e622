"""Read a checkpoint's arrays by name, in the layouts that `Graph` takes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cleanplate.onnx_models.arrays import Array
from cleanplate.onnx_models.runtime.graph import Graph, Layer, Value

IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406])
IMAGENET_STD = 255 * np.array([0.229, 0.224, 0.225])


@dataclass(frozen=True)
class Weights:
    """The arrays whose names start with `prefix`, as float64. `/` extends the prefix."""

    arrays: Mapping[str, Array]
    prefix: str = ""

    def __truediv__(self, name: str) -> "Weights":
        return Weights(self.arrays, f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Array:
        return self.arrays[self.prefix + name].astype(np.float64)

    def get_layer(self, name: str) -> Layer:
        """Return the weight and bias of the layer `name`, as stored."""
        return self[f"{name}.weight"], self[f"{name}.bias"]

    def get_linear(self, name: str) -> Layer:
        """Return a linear layer or 1x1 convolution as (inputs, outputs) weights and a bias."""
        weights, bias = self.get_layer(name)
        return weights.reshape(len(bias), -1).T, bias


def add_image_input(graph: Graph, name: str) -> Value:
    """Add a uint8 (height, width, 3) input; return it as ImageNet-normalised NCHW floats."""
    image = graph.add_input(name, "height", "width", 3, dtype=np.uint8)
    planes = graph.add_op(
        "Cast", graph.add_transpose(graph.add_op("Unsqueeze", image, [0]), 0, 3, 1, 2), to=1
    )
    planes = graph.add_op("Sub", planes, IMAGENET_MEAN[:, None, None])
    return graph.add_op("Div", planes, IMAGENET_STD[:, None, None])
