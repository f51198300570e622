"""Train DeepLabv3+'s head on one shot's scenes, and export it.

The ImageNet backbone is frozen, so its features are computed once for each scene and a CPU can
train the head in about a minute.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from cleanplate.onnx_models.arrays import Array
from cleanplate.onnx_models.deeplab.model import FIRST_OBJECT_CLASS, HEAD_INPUT_NAMES
from cleanplate.onnx_models.training.export import export_network

# NCHW: the backbone's features, the prior masks, and each class's true coverage from 0 to 1.
Batch = tuple[Sequence[Array], Array, Array]
ATROUS_RATES = 2, 4, 6  # DeepLab's 6, 12 and 18, for images a third of the size
CHANNEL_COUNT = 48


@dataclass(frozen=True)
class TrainingParameters:
    """The optimiser's settings and the regularisation."""

    peak_learning_rate: float = 8e-3
    continued_learning_rate: float = 3e-3  # the peak when a trained head is trained further
    warm_up_fraction: float = 0.1  # of the steps
    weight_decay: float = 0.05
    feature_dropout: float = 0.15  # probability of dropping a backbone channel
    class_frequency_offset: float = 0.02  # bounds the loss weight of a rare class


PARAMETERS = TrainingParameters()


def _build_conv_block(
    input_channels: int, output_channels: int, kernel_size: int = 1, dilation: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(
        input_channels,
        output_channels,
        kernel_size,
        1,
        dilation * (kernel_size // 2),
        dilation,
        bias=False,
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())


class HeadNetwork(nn.Module):
    """Atrous spatial pyramid pooling and a decoder, both guided by prior masks."""

    def __init__(self, object_count: int) -> None:
        super().__init__()
        self.reduce_16, self.reduce_32 = (
            _build_conv_block(256, CHANNEL_COUNT),
            _build_conv_block(512, CHANNEL_COUNT // 2),
        )
        self.guided = _build_conv_block(
            CHANNEL_COUNT + CHANNEL_COUNT // 2 + object_count, CHANNEL_COUNT, 3
        )
        self.atrous = nn.ModuleList(
            _build_conv_block(CHANNEL_COUNT, CHANNEL_COUNT // 2, 3, dilation)
            for dilation in ATROUS_RATES
        )
        self.pyramid = _build_conv_block(CHANNEL_COUNT + len(ATROUS_RATES) * CHANNEL_COUNT // 2, 16)
        self.reduce_4 = _build_conv_block(64, 16)
        self.decoder = nn.Sequential(
            _build_conv_block(32 + object_count, 24, 3),
            _build_conv_block(24, 16, 3),
            nn.Conv2d(16, FIRST_OBJECT_CLASS + object_count, 1),
        )

    def compute_logits(
        self, stride_4: Tensor, stride_16: Tensor, stride_32: Tensor, prior_masks: Tensor
    ) -> Tensor:
        """Return NCHW class logits at stride 4, from features and prior masks."""
        stride_16, stride_32 = (
            functional.dropout2d(x, PARAMETERS.feature_dropout, self.training)
            for x in (stride_16, stride_32)
        )
        stride_32 = functional.interpolate(
            self.reduce_32(stride_32), scale_factor=2, mode="bilinear"
        )
        x = self.guided(
            torch.cat(
                [self.reduce_16(stride_16), stride_32, functional.avg_pool2d(prior_masks, 4)], 1
            )
        )
        x = self.pyramid(torch.cat([x, *(layer(x) for layer in self.atrous)], 1))
        x = functional.interpolate(x, scale_factor=4, mode="bilinear")
        logits: Tensor = self.decoder(torch.cat([x, self.reduce_4(stride_4), prior_masks], 1))
        return logits

    def forward(
        self, stride_4: Tensor, stride_16: Tensor, stride_32: Tensor, prior_masks: Tensor
    ) -> Tensor:
        """Return NCHW class probabilities at stride 4."""
        return self.compute_logits(stride_4, stride_16, stride_32, prior_masks).softmax(1)


def train_head(
    object_count: int, batches: Iterable[Batch], step_count: int, state: Mapping[str, Array]
) -> tuple[bytes, dict[str, Array]]:
    """Take one step on each of `step_count` batches. Return the head as ONNX, and its state.

    Training continues from `state`, the result of an earlier call, unless that is empty.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # sums would otherwise depend on the number of threads
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            network, peak_rate = HeadNetwork(object_count), PARAMETERS.peak_learning_rate
            if state:
                network.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
                peak_rate = PARAMETERS.continued_learning_rate
            graph = _fit_and_export(network, batches, step_count, peak_rate)
            return graph, {name: x.numpy().copy() for name, x in network.state_dict().items()}
    finally:
        torch.set_num_threads(thread_count)


def _fit_and_export(
    network: HeadNetwork, batches: Iterable[Batch], step_count: int, peak_rate: float
) -> bytes:
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=PARAMETERS.weight_decay)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, peak_rate, step_count, pct_start=PARAMETERS.warm_up_fraction
    )
    for features, prior_masks, coverage in batches:
        inputs = tuple(
            torch.from_numpy(array).float().contiguous(memory_format=torch.channels_last)
            for array in (*features, prior_masks)
        )
        ground_truth = torch.from_numpy(coverage)
        # Inverse square root of the frequency: the plain inverse would dilate every object.
        class_weights = (ground_truth.mean((0, 2, 3)) + PARAMETERS.class_frequency_offset) ** -0.5
        loss = functional.cross_entropy(
            network.compute_logits(*inputs), ground_truth, class_weights
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return export_network(network, tuple(tensor[:1] for tensor in inputs), HEAD_INPUT_NAMES)
