"""The kinds of array that kernels take."""

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Int32s = NDArray[np.int32]
Integers = NDArray[np.int64]
