"""Export a torch network to ONNX."""

import io
import warnings
from collections.abc import Sequence

import torch


def export_network(
    network: torch.nn.Module,
    example_inputs: tuple[torch.Tensor, ...],
    input_names: Sequence[str],
    output_names: Sequence[str] = (),
    fold_constants: bool = True,
) -> bytes:
    """Return `network` as an ONNX file whose named NCHW tensors take any height and width.

    Without `fold_constants`, the weights keep the names that they have in the state dict.
    """
    names, file = (*input_names, *output_names), io.BytesIO()
    # The tracing exporter warns of its deprecation; its successor needs onnxscript.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            example_inputs,
            file,  # type: ignore[arg-type]
            input_names=list(input_names),
            output_names=list(output_names),
            dynamic_axes={name: {2: f"{name}_rows", 3: f"{name}_columns"} for name in names},
            dynamo=False,
            do_constant_folding=fold_constants,
        )
    return file.getvalue()
