"""Content hashes of JSON values and arrays. Saved solves store them, so they must not change."""

import json
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray


def hash_json(value: object) -> str:
    """Return 32 hexadecimal digits that identify a JSON `value`, whatever its order of keys."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def hash_array(array: NDArray[Any]) -> str:
    """Return 32 hexadecimal digits that identify the dtype, shape and bytes of `array`."""
    hasher = xxhash.xxh3_128(f"{array.dtype}{array.shape}".encode())
    hasher.update(np.ascontiguousarray(array).view(np.uint8).data)
    return hasher.hexdigest()
