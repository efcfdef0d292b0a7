"""Names for the array types that cross module boundaries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float32]
Frame = NDArray[np.uint8]
"""One RGB image: (height, width, 3)."""
Shape = tuple[int | None, ...]
"""None stands for an axis of any length."""
Tensors = dict[str, Array]
"""Arrays by the names that a graph gives them."""
