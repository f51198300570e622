"""FlowNet in torch: shared features, then three stages that warp, correlate and correct.

A stage also predicts each cell's confidence, and replaces each flow with a confidence-weighted mean
of near and far flows. That propagates motion and its boundaries through a hole, and is exact at any
speed because it is linear in the flow.

Tensors are NCHW and flows are in full-resolution pixels. The string keys of modules and parameters
are the weight names in flownet.onnx and in training checkpoints.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

STATE_CHANNELS = 48
CORRELATION_CHANNELS = 16
NEIGHBOUR_OFFSETS = [
    (x * distance, y * distance)
    for distance in (1, 3, 9)
    for x, y in ((1, 0), (0, 1), (-1, 0), (0, -1))
]
PUSH_PULL_LEVEL_COUNT = 5
MEASUREMENT_CHANNELS = 17  # the result of `_measure_alignment`


class Convolution(nn.Module):
    """A convolution and ReLU whose weights are a 2-D matrix, as the Muon optimiser requires."""

    def __init__(
        self, input_channels: int, output_channels: int, kernel_size: int = 3, stride: int = 1
    ) -> None:
        super().__init__()
        self._shape, self._stride = (
            (output_channels, kernel_size, kernel_size, input_channels),
            stride,
        )
        fan_in = input_channels * kernel_size * kernel_size
        matrix = torch.randn(output_channels, fan_in) * (1.5 / fan_in) ** 0.5
        self.register_parameter("matrix", nn.Parameter(matrix))
        self.register_parameter("bias", nn.Parameter(torch.zeros(output_channels)))

    def forward(self, x: Tensor) -> Tensor:
        weights = self.get_parameter("matrix").view(self._shape).permute(0, 3, 1, 2)
        padding = (self._shape[1] - 1) // 2
        x = x.contiguous(memory_format=torch.channels_last)
        return functional.conv2d(
            x, weights, self.get_parameter("bias"), self._stride, padding
        ).relu_()


class RefinementStage(nn.ModuleDict):
    """One refinement on a grid of `cell_size` pixels, which correlates within `radius` cells."""

    def __init__(self, cell_size: int, radius: int, feature_channels: int) -> None:
        super().__init__()
        self._cell_size, shifts = cell_size, range(-radius, radius + 1)
        self._offsets = [(x, y) for y in shifts for x in shifts]
        self["matched"] = nn.Conv2d(feature_channels, CORRELATION_CHANNELS, 1)
        input_channels = (
            feature_channels + STATE_CHANNELS + len(self._offsets) + MEASUREMENT_CHANNELS
        )
        self["entry"] = nn.Sequential(
            Convolution(input_channels, STATE_CHANNELS, 1),
            Convolution(STATE_CHANNELS, STATE_CHANNELS),
        )
        self["down"] = nn.ModuleList(
            nn.Sequential(
                Convolution(STATE_CHANNELS, STATE_CHANNELS, 4, 2),
                Convolution(STATE_CHANNELS, STATE_CHANNELS),
            )
            for _ in range(3 if cell_size == 4 else 2)
        )
        self["up"] = nn.ModuleList(
            Convolution(STATE_CHANNELS, STATE_CHANNELS) for _ in self["down"].children()
        )
        self["head"] = nn.Conv2d(STATE_CHANNELS, 7 + len(NEIGHBOUR_OFFSETS) + 2, 1)
        for parameter in self["head"].parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, detail: Tensor, visible: Tensor, features: Tensor, state: Tensor, flow: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the new state and flow. `features` holds the first frames, then the second."""
        with torch.no_grad():
            measurements, steps = _measure_alignment(detail, visible, flow, self._cell_size)
        first, second = self["matched"](features).contiguous().chunk(2)
        second = _warp_image(second.float(), flow / self._cell_size).to(first.dtype)
        scores = [
            (first * shifted).sum(1, True) / 8 for shifted in _shift_image(second, self._offsets)
        ]
        inputs = [features.chunk(2)[0], state, torch.cat(scores, 1), measurements.to(first.dtype)]
        levels = [self["entry"](_concat_channels(inputs))]
        for down in self["down"].children():
            levels.append(down(levels[-1]))
        state = levels.pop()
        for up in self["up"].children():
            state = up(_resize_like(state, levels[-1], "nearest") + levels.pop())

        outputs = self["head"](state).float().contiguous()
        correction, final_correction, gates, confidence, selection_logits = outputs.split(
            [2, 2, 2, 1, len(NEIGHBOUR_OFFSETS) + 2], 1
        )
        visible = measurements[:, :1]
        flow = flow + correction + (gates[:, :1] + 0.2) * steps[0] + (gates[:, 1:] + 0.2) * steps[1]
        confidence = 6 * torch.tanh((2 * confidence + 4 * visible - 4) / 6)
        candidates = _shift_image(torch.cat([flow, confidence], 1), [(0, 0), *NEIGHBOUR_OFFSETS])
        candidates.append(
            torch.cat([interpolate_flow(flow, confidence.exp()), torch.zeros_like(confidence)], 1)
        )
        flows, confidences = torch.stack(candidates, 1).split([2, 1], 2)
        selection_prior = torch.tensor([4.0] + [0] * len(NEIGHBOUR_OFFSETS) + [1]).view(-1, 1, 1, 1)
        weights = (confidences + 2 * selection_logits[:, :, None] + selection_prior).softmax(1)
        return state, (weights * flows).sum(1) + 0.25 * final_correction


class FlowNetwork(nn.ModuleDict):
    """The complete network."""

    def __init__(self) -> None:
        super().__init__()
        self["fine"] = nn.Sequential(
            Convolution(3, 16, 4, 2), Convolution(16, 32, 4, 2), Convolution(32, 32)
        )
        self["coarse"] = nn.Sequential(Convolution(32, 48, 4, 2), Convolution(48, 48))
        self["stages"] = nn.ModuleList(
            [RefinementStage(8, 2, 48), RefinementStage(4, 1, 32), RefinementStage(4, 1, 32)]
        )
        self["head"] = nn.Conv2d(STATE_CHANNELS, 4 * 9 + 1, 1)

    def forward(
        self, frames: Tensor, mattes: Tensor, initial_flow: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the flow and its confidence (0 to 1), at half resolution.

        `frames` (0 to 255) and `mattes` (1 where masked) are (batch, 2, height, width), with sides
        that are multiples of 32. `initial_flow` is the DIS estimate, at half resolution.
        """
        flows, confidence_logits = self.estimate_stages(frames, mattes, initial_flow)
        return flows[-1], _resize_like(confidence_logits.sigmoid(), initial_flow)

    def estimate_stages(
        self, frames: Tensor, mattes: Tensor, initial_flow: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Return each stage's flow and the upsampled flow, and the logits of the confidence."""
        visible = 1 - mattes
        detail = _normalize_contrast(frames, visible)
        planes = torch.stack([detail, (frames / 128 - 1) * visible, mattes], 2)
        fine = self["fine"](torch.cat([planes[:, 0], planes[:, 1]]))
        coarse = self["coarse"](fine)

        near_hole = functional.max_pool2d(functional.avg_pool2d(mattes.amax(1, True), 4), 3, 1, 1)
        completed_flow = interpolate_flow(
            functional.avg_pool2d(initial_flow, 2), 30 * (near_hole == 0) + 1e-4
        )
        flow = functional.avg_pool2d(completed_flow, 2)
        state = torch.zeros_like(coarse.chunk(2)[0])
        coarse_stage, *fine_stages = self["stages"].children()
        state, refined_flow = coarse_stage(detail, visible, coarse, state, flow)
        state, flows = (
            _resize_like(state, completed_flow, "nearest"),
            [completed_flow + _resize_like(refined_flow - flow, completed_flow)],
        )
        for stage in fine_stages:
            state, flow = stage(detail, visible, fine, state, flows[-1].detach())
            flows.append(flow)

        weights, confidence_logits = self["head"](state).float().contiguous().split([36, 1], 1)
        neighbour_flows = torch.stack(
            _shift_image(flow, [(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)]), 1
        )
        tent = torch.tensor([[0.25, 0.75, 0.01], [0.01, 0.75, 0.25]])
        prior = torch.einsum("ay,bx->yxab", tent, tent).log().reshape(36, 1, 1)
        weights = torch.stack((weights + prior).split(4, 1), 1).softmax(1)
        subpixel_flows = [(weights * neighbour_flows[:, :, axis, None]).sum(1) for axis in range(2)]
        return [
            *flows,
            functional.pixel_shuffle(torch.cat(subpixel_flows, 1), 2),
        ], confidence_logits


def interpolate_flow(flow: Tensor, weight: Tensor) -> Tensor:
    """Return a smooth flow that matches `flow` where `weight` is high, by push-pull filtering."""
    sums = [torch.cat([flow * weight, weight], 1)]
    for _ in range(PUSH_PULL_LEVEL_COUNT):
        sums.append(2 * functional.avg_pool2d(sums[-1], 2, ceil_mode=True))
    total = sums[-1].mean((2, 3), True)
    filled = total[:, :2] / total[:, 2:]
    for level in reversed(sums):
        filled = (level[:, :2] + _resize_like(filled, level)) / (level[:, 2:] + 1)
        filled = (level[:, :2] + _blur_image(filled)) / (level[:, 2:] + 1)
    return filled


def _normalize_contrast(frames: Tensor, visible: Tensor) -> Tensor:
    """Return the frames with local mean 0 and normalised contrast, and 0 where masked."""
    coverage = _blur_image(functional.avg_pool2d(visible, 4)) + 1e-4

    def compute_local_mean(values: Tensor) -> Tensor:
        return _resize_like(
            _blur_image(functional.avg_pool2d(values * visible, 4)) / coverage, frames
        )

    weight = compute_local_mean(visible) + 1e-4
    detail = (frames - compute_local_mean(frames) / weight) * visible
    return detail / (compute_local_mean(detail.abs()).mean(1, True) + 4)


def _measure_alignment(
    detail: Tensor, visible: Tensor, flow: Tensor, cell_size: int
) -> tuple[Tensor, list[Tensor]]:
    """Return each cell's alignment features, and the Lucas-Kanade steps for two window sizes."""
    scale, pair = cell_size // 4, torch.cat([detail, visible], 1)
    pair = functional.avg_pool2d(pair, scale) if scale > 1 else pair
    first, first_visible = pair[:, :1], pair[:, 2:3]
    second, second_visible = _warp_image(pair[:, 1::2], _resize_like(flow, pair) / scale).split(
        1, 1
    )
    cross = [(1, 0), (-1, 0), (0, 1), (0, -1)]
    right, left, below, above = _shift_image(first_visible * second_visible, cross)
    valid = right * left * below * above
    right, left, below, above = _shift_image((first + second) / 4, cross)
    x, y, error = (right - left) * valid, (below - above) * valid, (first - second) * valid
    products = [x * x, x * y, y * y, x * error, y * error, error * error, valid, first_visible]
    sums = torch.cat([functional.avg_pool2d(product, 4) for product in products], 1)
    steps = []
    for window, damping in (sums, 0.01), (_blur_image(sums), 0.003):
        xx, xy, yy, xe, ye = window[:, :5].split(1, 1)
        xx, yy = xx + damping, yy + damping
        step = torch.cat([yy * xe - xy * ye, xx * ye - xy * xe], 1) / (xx * yy - xy * xy)
        steps.append(step.clamp(-1.5, 1.5) * scale)
    near = _blur_image(flow)
    far = _resize_like(_blur_image(_blur_image(functional.avg_pool2d(flow, 4))), flow)
    signed = [*(4 * step for step in steps), 8 * (flow - near), 3 * (flow - far), flow / 4]
    values = torch.cat([*signed, 20 * sums[:, :3], 20 * sums[:, 5:6]], 1)
    values = values.sign() * (1 + values.abs()).log()
    inside = torch.ones_like(sums[:, :1])
    return torch.cat([sums[:, 6:], _warp_image(inside, flow / cell_size), values], 1), steps


def _warp_image(image: Tensor, flow: Tensor) -> Tensor:
    """Return `image` sampled at each position plus `flow`, and 0 outside its bounds."""
    ones = torch.ones_like(flow[:1, 0])
    columns, rows = ones.cumsum(2), ones.cumsum(1)
    x = (2 * (columns + flow[:, 0]) - 1) / columns[:, :, -1:] - 1
    y = (2 * (rows + flow[:, 1]) - 1) / rows[:, -1:] - 1
    return functional.grid_sample(image, torch.stack([x, y], -1), align_corners=False)


def _shift_image(image: Tensor, offsets: list[tuple[int, int]]) -> list[Tensor]:
    radius = max(max(map(abs, offset)) for offset in offsets)
    padded = functional.pad(image, (radius,) * 4, "replicate")
    return [
        padded[:, :, radius + y : y - radius or None, radius + x : x - radius or None]
        for x, y in offsets
    ]


def _concat_channels(images: list[Tensor]) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        return torch.cat(images, 1)
    # Channels-last for the next convolution, which saves a fifth of the training time.
    return torch.cat([image.permute(0, 2, 3, 1).contiguous() for image in images], 3).permute(
        0, 3, 1, 2
    )


def _blur_image(image: Tensor) -> Tensor:
    return functional.avg_pool2d(image, 3, 1, 1, count_include_pad=False)


def _resize_like(image: Tensor, reference: Tensor, mode: str = "bilinear") -> Tensor:
    resized: Tensor = functional.interpolate(image, reference.shape[2:], mode=mode)
    return resized
