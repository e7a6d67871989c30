import numpy as np
import pytest


@pytest.fixture(scope="session")
def problem():
    """Inputs for `predict`: four sources of each type, gains, and uneven channels."""
    random = np.random.default_rng(1)
    rows, channels, sources = 30, 3, 4
    gains = random.normal(size=(5, 6, channels, 4, 2)) @ [0.3, 0.3j] + [1, 0, 0, 1]
    arrays = {
        "uvw": random.normal(size=(rows, 3)) * 3000,
        "frequency": np.array([1.0e9, 1.07e9, 1.4e9]),
        "gaussian_shape": random.uniform([2e-5, 0, 0], [6e-5, 2e-5, 3], (sources, 3)),
        "sersic_shape": random.uniform([-0.4, -0.4, 0], [0.4, 0.4, 2e-5], (sources, 3)),
        "gains": gains,
        "antenna1": random.integers(0, 6, rows, np.int32),
        "antenna2": random.integers(0, 6, rows, np.int32),
        "time_index": np.arange(rows, dtype=np.int32) // 6,
    }
    for kind in ("point", "gaussian", "sersic"):
        arrays[f"{kind}_lm"] = random.uniform(-0.05, 0.05, (sources, 2))
        arrays[f"{kind}_stokes"] = random.normal(size=(sources, channels, 4))
    return arrays
