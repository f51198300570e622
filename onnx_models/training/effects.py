"""Train EffectNet on synthetic scenes, and export it."""

import argparse
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from cleanplate.onnx_models.effects.inputs import (
    FEATURE_COUNT,
    MASK_FEATURE,
    SIDE_STEP_PIXELS,
    Output,
)
from cleanplate.onnx_models.training.effect_network import EffectNet
from cleanplate.onnx_models.training.effect_samples import generate_samples
from cleanplate.onnx_models.training.optimiser import MatrixOptimiser, schedule_rates
from cleanplate.onnx_models.training.sample_pool import SamplePool

WEIGHT_DECAY = 0.05
OUTPUT_WEIGHTS = 1, 1, 2, 0.7, 0.4, 2  # in the order of `Output`
LOG_INTERVAL_STEPS = 1000


def compute_loss(logits: Tensor, labels: Tensor, features: Tensor) -> Tensor:
    """Return cross-entropy outside the object's mask, plus a Dice term for each effect."""
    outside = (features[:, None, :, :, MASK_FEATURE] == 0).float()
    weights = torch.cat([outside * weight for weight in OUTPUT_WEIGHTS], dim=1)
    weights[:, Output.SOFTNESS] *= labels[:, Output.SHADOW]
    entropy = functional.binary_cross_entropy_with_logits(logits, labels, weights)
    predicted, expected = (
        each[:, : Output.SOFTNESS] * outside for each in (logits.sigmoid(), labels)
    )
    overlap, total = (each.sum((0, 2, 3)) for each in (predicted * expected, predicted + expected))
    return 30 * entropy + 0.5 * (1 - (2 * overlap + 100) / (total + 100)).mean()


def train_network(
    network: EffectNet, draw_batch: Callable[[], list[Tensor]], rates: Iterable[float]
) -> None:
    """Take one step for each learning rate in `rates`, on a batch of features and labels."""
    network.train()
    for weight in network.parameters():  # convolutions are faster in this layout
        if weight.ndim == 4:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    optimiser, losses = MatrixOptimiser(network, WEIGHT_DECAY), []
    for step, rate in enumerate(rates, 1):
        # A random crop and a mirror image keep the network from memorising a scene.
        top, left = torch.randint(SIDE_STEP_PIXELS, (2,)).tolist()
        crop = slice(top, top - SIDE_STEP_PIXELS), slice(left, left - SIDE_STEP_PIXELS)
        features, labels = (each[:, *crop].flip([2] * (step % 2)) for each in draw_batch())
        with torch.autocast("cuda", torch.bfloat16, enabled=features.is_cuda):
            logits = network(features)
        loss = compute_loss(logits.float(), labels.permute(0, 3, 1, 2) / 255, features)
        optimiser.minimise_loss(loss, rate)
        losses.append(loss.detach())
        if step % LOG_INTERVAL_STEPS == 0:
            tqdm.write(f"step {step}: loss {torch.stack(losses).mean().item():.4f}")
            losses.clear()


def export_network(network: EffectNet, path: Path) -> None:
    """Write `network` as ONNX, for one input of any size."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.to("cpu").eval(),
            (torch.zeros((1, 64, 96, FEATURE_COUNT), dtype=torch.int8),),
            path,
            input_names=["features"],
            output_names=["logits"],
            dynamic_axes={"features": {1: "height", 2: "width"}},
            dynamo=False,
        )


def main() -> None:
    """Train, starting from DIRECTORY/effectnet.pt if it exists, and write effectnet.onnx."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="for the checkpoint and the model")
    parser.add_argument("--minutes", type=float, default=240)
    parser.add_argument("--batch", type=int, default=12)
    parser.add_argument("--rate", type=float, default=4e-3, help="the peak learning rate")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--pool-gb", type=float, default=12, help="device memory for examples")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    network, checkpoint = EffectNet(), options.directory / "effectnet.pt"
    if checkpoint.exists():
        network.load_state_dict(torch.load(checkpoint, "cpu"))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    with SamplePool(generate_samples, options.workers, device, int(options.pool_gb * 1e9)) as pool:
        rates = schedule_rates(options.rate, 60 * options.minutes)
        train_network(network.to(device), lambda: pool.draw_batch(options.batch), rates)
    print(f"{pool.sample_count} examples")
    torch.save(network.state_dict(), checkpoint)
    export_network(network, options.directory / "effectnet.onnx")


if __name__ == "__main__":
    main()
