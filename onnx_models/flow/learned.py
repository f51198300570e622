"""Run a flow network: FlowNet, or a studio's own under the contract in docs/flow.md."""

from pathlib import Path

import cv2
import numpy as np

from cleanplate.errors import CleanplateError, MachineError
from cleanplate.onnx_models.arrays import Array, Image
from cleanplate.onnx_models.flow.classical import (
    FlowEstimate,
    estimate_dis_flow,
    fill_masked_pair,
    get_half_size,
)
from cleanplate.onnx_models.runtime.session import Runtime, Session

FLOWNET_PATH = Path(__file__).with_name("flownet.onnx")
FLOWNET_INPUT_NAMES = "frames", "mattes", "guess"  # stored in ONNX files: see README.md
FLOWNET_OUTPUT_NAMES = "flow", "confidence"
FLOWNET_SIDE_STEP_PIXELS = 32  # the sides of the input frames are multiples of these
STUDIO_SIDE_STEP_PIXELS = 64
MIN_PAN_PIXELS = 2  # a median flow of this size is subtracted before FlowNet runs
CONTRACT_REFERENCE = "see docs/flow.md for a flow model's inputs and outputs"


def open_network(graph: bytes, name: str, runtime: Runtime) -> "FlowNet | StudioModel":
    """Return the estimator for the ONNX file `graph`. Errors identify it by `name`."""
    try:
        session = runtime.open_session(graph)
    except MachineError as error:
        raise CleanplateError(f"{name} is not a model that can be opened: {error}") from error
    if tuple(session.input_shapes) == FLOWNET_INPUT_NAMES:
        return FlowNet(session)
    return StudioModel(session, name)


def build_flownet_inputs(
    first: Image, second: Image, initial_estimate: FlowEstimate
) -> dict[str, Array]:
    """Return FlowNet's padded inputs by ONNX name, without the batch axis.

    `first` and `second` are as for `estimate_dis_flow`, and `initial_estimate` is its result.
    """
    frames = _pad_planes(np.array([first, second], np.float32), FLOWNET_SIDE_STEP_PIXELS, np.nan)
    initial_flow = _pad_planes(
        initial_estimate.flow.transpose(2, 0, 1), FLOWNET_SIDE_STEP_PIXELS // 2, 0
    )
    mattes = ~np.isfinite(frames)
    frames[mattes] = 0
    tensors = frames, mattes.astype(np.float32), initial_flow
    return dict(zip(FLOWNET_INPUT_NAMES, tensors, strict=True))


class FlowNet:
    """Corrects the DIS estimate, and predicts the flow inside holes."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __call__(self, first: Image, second: Image) -> FlowEstimate:
        """Return the flow between grey frames (height, width), 0 to 255, NaN where masked."""
        initial_estimate = estimate_dis_flow(first, second)
        shift: Array = np.zeros(2, np.float32)
        samples = initial_estimate.flow[::4, ::4][initial_estimate.confidence[::4, ::4] > 0]
        # DIS estimates zero flow in a hole, which is a large error during a pan.
        if (
            len(samples)
            and np.abs(median_flow := np.rint(np.median(samples, axis=0))).max() >= MIN_PAN_PIXELS
        ):
            shift, flags = median_flow, cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
            matrix: Array = np.c_[np.eye(2), shift]
            size = first.shape[::-1]
            second = cv2.warpAffine(
                second.astype(np.float32), matrix, size, None, flags, 0, (np.nan,)
            )
            initial_estimate = estimate_dis_flow(first, second)
        inputs = build_flownet_inputs(first, second, initial_estimate)
        flow, confidence = self._session.run_graph(
            {name: tensor[None] for name, tensor in inputs.items()}
        )
        width, height = get_half_size(first)
        return FlowEstimate(
            cv2.merge(list(flow[0, :, :height, :width])) + shift, confidence[0, 0, :height, :width]
        )


class StudioModel:
    """A two-frame model that follows the contract in docs/flow.md."""

    def __init__(self, session: Session, name: str) -> None:
        self._session, self._name = session, name
        shapes = list(session.input_shapes.values())
        if len(shapes) not in (2, 4) or any(len(shape) != 4 for shape in shapes):
            raise CleanplateError(f"{name} does not take two frames: {CONTRACT_REFERENCE}")
        _, channels, height, width = shapes[0]
        self._channel_count, self._fixed_size = channels or 3, (width, height)

    def __call__(self, first: Image, second: Image) -> FlowEstimate:
        """Return the flow between grey frames (height, width), 0 to 255, NaN where masked."""
        mattes = np.isnan(np.stack([first, second]))
        frames = fill_masked_pair(first.astype(np.float32), second.astype(np.float32))
        size = [
            fixed
            or max(
                2 * STUDIO_SIDE_STEP_PIXELS,
                round(side / STUDIO_SIDE_STEP_PIXELS) * STUDIO_SIDE_STEP_PIXELS,
            )
            for fixed, side in zip(self._fixed_size, first.shape[::-1], strict=True)
        ]
        planes = [cv2.resize(plane.astype(np.float32), size) for plane in (*frames, *mattes)]
        inputs = [np.tile(plane, (1, self._channel_count, 1, 1)) for plane in planes[:2]]
        inputs += [plane[None, None] for plane in planes[2:]]
        flow, *extra_outputs = self._session.run_graph(
            dict(zip(self._session.input_shapes, inputs, strict=False))
        )
        if flow.shape != (1, 2, *size[::-1]) or not np.isfinite(flow).all():
            raise CleanplateError(
                f"{self._name} does not give a flow for each pixel: {CONTRACT_REFERENCE}"
            )
        half_resolution, flow_scale = (
            get_half_size(first),
            np.divide(first.shape[::-1], size, dtype=np.float32),
        )
        confidence: Image = np.ones(first.shape, np.float32)
        if extra_outputs and extra_outputs[0].shape == (1, 1, *size[::-1]):
            confidence = cv2.resize(
                np.nan_to_num(extra_outputs[0][0, 0]).clip(0, 1), first.shape[::-1]
            )
        if len(self._session.input_shapes) == 2:  # the model has no matte inputs
            confidence[mattes.any(axis=0)] = 0
        flow, confidence = (
            cv2.resize(plane.astype(np.float32), half_resolution, interpolation=cv2.INTER_AREA)
            for plane in (flow[0].transpose(1, 2, 0), confidence)
        )
        return FlowEstimate(flow * flow_scale, confidence)


def _pad_planes(planes: Image, step: int, value: float) -> Image:
    """Pad (count, height, width) at the bottom and right to multiples of `step`."""
    padding = [(0, 0), *((0, -side % step) for side in planes.shape[1:])]
    return np.pad(planes, padding, constant_values=value)
