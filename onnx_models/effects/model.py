"""Run EffectNet in ONNX Runtime."""

from functools import cache
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from cleanplate.onnx_models.runtime.session import Runtime, Session

EFFECTNET_PATH = Path(__file__).with_name("effectnet.onnx")


@cache
def hash_model() -> str:
    """Return a cache key for the shipped weights."""
    return xxhash.xxh3_128_hexdigest(EFFECTNET_PATH.read_bytes())


@cache
def open_effectnet() -> Session:
    """Return the network's session. It is small, so it runs on one CPU thread for each frame."""
    return Runtime.select_device("cpu", 1).open_session(EFFECTNET_PATH)


def predict_effects(session: Session, features: NDArray[np.int8]) -> NDArray[np.float32]:
    """Return probabilities (outputs, height, width), in the order of `inputs.Output`.

    They are the mean of the predictions for `features` and for their mirror image.
    """
    direct, mirrored = (
        session.run_graph({"features": np.ascontiguousarray(each[None])})[0][0]
        for each in (features, features[:, ::-1])
    )
    total = np.tanh(direct / 2) + np.tanh(mirrored[..., ::-1] / 2)
    return np.asarray(0.5 + total / 4)
