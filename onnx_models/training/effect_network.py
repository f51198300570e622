"""EffectNet's architecture: a small U-Net with attention at its two coarsest levels."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from cleanplate.onnx_models.effects.inputs import FEATURE_COUNT, FEATURE_SCALE, Output

WIDTHS = 16, 24, 40, 64, 96  # channels at 1, 1/2, 1/4, 1/8 and 1/16 of the input's size
HEAD_COUNT = 4


def _create_layer(inputs: int, outputs: int, stride: int = 1, size: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Residual(nn.Module):
    """Two convolutions with a skip connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_create_layer(width, width), _create_layer(width, width)[:2])

    def forward(self, planes: Tensor) -> Tensor:
        """Return features of the same shape, (batch, width, rows, columns)."""
        return functional.relu(planes + self.branch(planes))


class Attention(nn.Module):
    """A transformer block, which relates a distant or detached effect to its object."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.position = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, planes: Tensor) -> Tensor:
        """Return features of the same shape, (batch, width, rows, columns)."""
        tokens = (planes + self.position(planes)).flatten(2).transpose(1, 2)
        query, key, value = (
            each.reshape(each.size(0), each.size(1), HEAD_COUNT, -1).transpose(1, 2)
            for each in self.projection(tokens).chunk(3, dim=2)
        )
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return (tokens + self.perceptron(tokens)).transpose(1, 2).reshape_as(planes)


class EffectNet(nn.Module):
    """Labels each pixel from the features of `inputs.build_features`."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(FEATURE_COUNT, WIDTHS[0], 1), nn.ReLU(inplace=True))
        encoder = [
            nn.Sequential(_create_layer(fine, coarse, 2), _create_layer(coarse, coarse))
            for fine, coarse in pairwise(WIDTHS)
        ]
        for stage, width in zip(encoder[-2:], WIDTHS[-2:], strict=True):
            stage.append(Residual(width))
        self.encoder = nn.ModuleList(encoder)
        self.attention = nn.Sequential(*(Attention(WIDTHS[-1]) for _ in range(3)))
        levels = list(pairwise(WIDTHS[1:]))[::-1]
        self.reducers = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in levels)
        decoder = [_create_layer(fine, fine) for fine, _ in levels]
        decoder[0].append(Attention(WIDTHS[-2]))
        self.decoder = nn.ModuleList(decoder)
        self.refiner = nn.Conv2d(WIDTHS[0], WIDTHS[0], 3, padding=1, groups=WIDTHS[0])
        self.coarse_head = nn.Sequential(
            nn.Conv2d(WIDTHS[1], 4 * len(Output), 3, padding=1), nn.PixelShuffle(2)
        )
        self.fine_head = nn.Conv2d(WIDTHS[0], len(Output), 1)
        nn.init.constant_(self.fine_head.get_parameter("bias"), -3)  # effects are rare

    def forward(self, features: Tensor) -> Tensor:
        """Map int8 (batch, height, width, features) to logits (batch, outputs, height, width)."""
        fine = self.stem(features.permute(0, 3, 1, 2).float() / FEATURE_SCALE)
        levels = [fine]
        for stage in self.encoder:
            levels.append(stage(levels[-1]))
        planes = self.attention(levels.pop())
        for reducer, stage in zip(self.reducers, self.decoder, strict=True):
            planes = stage(functional.interpolate(reducer(planes), scale_factor=2.0) + levels.pop())
        return self.coarse_head(planes) + self.fine_head(fine + self.refiner(fine).relu())
