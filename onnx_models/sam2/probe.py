"""Check that SAM 2 gives a correct result on a device."""

import numpy as np

from cleanplate.errors import MachineError
from cleanplate.onnx_models.runtime.session import GpuLister, Runtime
from cleanplate.onnx_models.sam2.build import prepare_graphs
from cleanplate.onnx_models.sam2.model import FOREGROUND_LABEL, load_sam2

MAX_ERROR_FRACTION = 0.05


def probe_sam2(device: str = "auto", list_opencl_gpus: GpuLister = list) -> str:
    """Segment a synthetic disc and return the runtime's name, or raise MachineError.

    The arguments are those of `Runtime.select_device`.
    """
    runtime = Runtime.select_device(device, 1, list_opencl_gpus)
    rows, columns = np.indices((256, 256))
    disc = np.hypot(rows - 128, columns - 128) < 64
    image = np.where(disc[..., None], (220, 60, 40), (40, 90, 160)).astype(np.uint8)
    model = load_sam2(runtime)
    masks = model.decode_masks(model.encode_image(image), clicks=[(128, 128, FOREGROUND_LABEL)])
    if ((masks.logits[masks.best_index] > 0) != disc[2::4, 2::4]).mean() > MAX_ERROR_FRACTION:
        raise MachineError(
            f"the model gives wrong results on {runtime.name}: "
            f"delete {prepare_graphs()} and install again"
        )
    return runtime.name
