"""Array types of the models' inputs, outputs and weights."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]  # a tensor whose shape and dtype the function or field documents
Image = NDArray[Any]  # (height, width) or (height, width, channels); rows run from the top
