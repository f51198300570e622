"""Train FlowNet on generated scenes, and export it.

    python -m cleanplate.onnx_models.training.flow DIRECTORY

A step's scenes depend on its index alone. Run the command again to resume from DIRECTORY.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
from onnx.numpy_helper import to_array
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from cleanplate.onnx_models.flow.classical import estimate_dis_flow, get_half_size
from cleanplate.onnx_models.flow.learned import (
    FLOWNET_INPUT_NAMES,
    FLOWNET_OUTPUT_NAMES,
    build_flownet_inputs,
)
from cleanplate.onnx_models.training.export import export_network
from cleanplate.onnx_models.training.flow_network import FlowNetwork
from cleanplate.onnx_models.training.flow_scenes import SceneGenerator

TRAINING_DATASET_SEED = 0


@dataclass(frozen=True)
class TrainingParameters:
    """The schedule and the loss weights that produced flownet.onnx."""

    step_count: int = 20_000
    batch_size: int = 6
    checkpoint_interval_steps: int = 200
    scene_shapes: tuple[tuple[int, int], ...] = (128, 160), (160, 128), (128, 128), (160, 192)
    learning_rate: float = 2e-3
    warm_up_steps: int = 100
    decay_fraction: float = 0.6  # of the steps, over which the learning rate falls to 0
    stage_weights: tuple[float, ...] = 0.3, 0.4, 0.2, 1  # three stages and the upsampled flow
    hole_weight: float = 3  # relative to visible pixels
    confidence_weight: float = 0.3
    confidence_scale_pixels: float = 0.5  # the error at which the target confidence is 1 / e


def generate_batch(
    scenes: SceneGenerator, step: int, parameters: TrainingParameters
) -> list[Tensor]:
    """Return the NCHW frames, mattes, DIS estimates and true flows of training step `step`."""
    samples, size, shapes = [], parameters.batch_size, parameters.scene_shapes
    for seed in range(step * size, (step + 1) * size):
        frames, mattes, flow = scenes.generate_scene(seed, shapes[step % len(shapes)])
        first, second = np.where(mattes, np.float32("nan"), frames)
        inputs = build_flownet_inputs(first, second, estimate_dis_flow(first, second))
        flow = cv2.resize(flow, get_half_size(flow), interpolation=cv2.INTER_AREA)
        samples.append((*inputs.values(), flow.transpose(2, 0, 1)))
    return [
        torch.from_numpy(np.array(part, np.float32, order="C"))
        for part in zip(*samples, strict=True)
    ]


def compute_loss(
    flows: list[Tensor],
    confidence_logits: Tensor,
    mattes: Tensor,
    true_flow: Tensor,
    parameters: TrainingParameters,
) -> Tensor:
    """Return the scalar loss of the results of `FlowNetwork.estimate_stages`.

    A fill needs 0.1 pixel accuracy, so a logarithmic term emphasises small errors.
    """
    loss, errors = torch.zeros(()), []
    for flow, stage_weight in zip(flows, parameters.stage_weights, strict=True):
        target_flow, hole = (
            functional.avg_pool2d(tensor, tensor.shape[2] // flow.shape[2])
            for tensor in (true_flow, mattes[:, :1])
        )
        errors.append(((flow - target_flow).square().sum(1, True) + 1e-4).sqrt())
        cost = 0.4 * errors[-1] + 0.4 * (errors[-1] / 0.2).log1p()
        loss = loss + stage_weight * (cost * (1 + (parameters.hole_weight - 1) * hole)).mean()
    target_confidence = (-errors[-2].detach() / parameters.confidence_scale_pixels).exp()
    return loss + parameters.confidence_weight * functional.binary_cross_entropy_with_logits(
        confidence_logits, target_confidence
    )


def train_flownet(
    checkpoint_path: Path, scenes: SceneGenerator, parameters: TrainingParameters
) -> FlowNetwork:
    """Return the trained network, resuming from `checkpoint_path` if it exists."""
    torch.manual_seed(0)
    network, step_count = FlowNetwork(), parameters.step_count
    named = list(network.named_parameters())
    matrices = [parameter for name, parameter in named if name.endswith("matrix")]
    others = [parameter for name, parameter in named if not name.endswith("matrix")]
    optimisers = [
        torch.optim.Muon(matrices, weight_decay=0.03, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, weight_decay=0),
    ]
    components: list[FlowNetwork | torch.optim.Optimizer] = [network, *optimisers]
    first_step = 0
    if checkpoint_path.exists():
        first_step, *states = torch.load(checkpoint_path)
        for component, state in zip(components, states, strict=True):
            component.load_state_dict(state)
    progress = tqdm(
        range(first_step, step_count), initial=first_step, total=step_count, mininterval=10
    )
    losses = []
    for step in progress:
        frames, mattes, initial_flow, true_flow = generate_batch(scenes, step, parameters)
        with torch.autocast("cpu", torch.bfloat16):
            flows, confidence_logits = network.estimate_stages(frames, mattes, initial_flow)
        loss = compute_loss(flows, confidence_logits, mattes, true_flow, parameters)
        network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        for optimiser in optimisers:
            warm_up, decay = (
                (step + 1) / parameters.warm_up_steps,
                (step_count - step) / (parameters.decay_fraction * step_count),
            )
            optimiser.param_groups[0]["lr"] = parameters.learning_rate * min(warm_up, decay, 1)
            optimiser.step()
        losses.append(loss.item())
        if (step + 1) % parameters.checkpoint_interval_steps == 0 or step + 1 == step_count:
            partial_path = checkpoint_path.with_suffix(".partial")
            torch.save(
                [step + 1, *(component.state_dict() for component in components)], partial_path
            )
            partial_path.replace(checkpoint_path)
            progress.set_postfix(loss=np.mean(losses[-parameters.checkpoint_interval_steps :]))
    return network


def export_flownet(network: FlowNetwork) -> bytes:
    """Return `network` as an ONNX file from which `load_flownet` can restore it."""
    examples = torch.zeros(1, 2, 128, 128), torch.zeros(1, 2, 128, 128), torch.zeros(1, 2, 64, 64)
    return export_network(
        network, examples, FLOWNET_INPUT_NAMES, FLOWNET_OUTPUT_NAMES, fold_constants=False
    )


def load_flownet(path: Path) -> FlowNetwork:
    """Return the network with the weights of an exported ONNX file."""
    network, weights = FlowNetwork(), onnx.load(path).graph.initializer
    network.load_state_dict({tensor.name: torch.tensor(to_array(tensor)) for tensor in weights})
    return network


def main() -> None:
    """Train, and write flownet.onnx."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the checkpoint and flownet.onnx")
    parser.add_argument("--steps", type=int, default=TrainingParameters.step_count)
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # sums would otherwise depend on the number of threads
    cv2.setNumThreads(1)
    scenes, parameters = SceneGenerator(TRAINING_DATASET_SEED), TrainingParameters(options.steps)
    network = train_flownet(options.directory / "checkpoint.pt", scenes, parameters)
    (options.directory / "flownet.onnx").write_bytes(export_flownet(network))


if __name__ == "__main__":
    main()
