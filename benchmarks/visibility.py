"""Prediction beside codex-africanus's `wsclean_predict`, on the same problems in float64.

The peer gives Stokes I alone, on one core. `predict` gives four correlations, on all cores.
"""

import time
from typing import Any

import numpy as np
from africanus.rime import wsclean_predict

from benchmarks.harness import print_table, race
from datalayer.visibility import predict, visibility_feed

# Source type, sources, rows, channels, and whether the channels are evenly spaced.
PROBLEMS = [
    ("point", 100, 10_000, 64, True),
    ("point", 100, 10_000, 64, False),
    ("gaussian", 100, 10_000, 64, True),
    ("gaussian", 100, 10_000, 64, False),
    ("point", 3000, 700, 24, True),
    ("point", 50, 351, 16, True),
    ("point", 200, 300, 1024, True),
    ("point", 10, 30_000, 64, True),
    ("point", 1, 30_000, 64, True),
]


def compare(kind: str, sources: int, rows: int, channels: int, even: bool) -> list[str]:
    random = np.random.default_rng(0)
    uvw, lm = random.normal(size=(rows, 3)) * 2000, random.uniform(-0.02, 0.02, (sources, 2))
    flux, shape = random.uniform(size=sources), random.uniform(0, 5e-5, (sources, 3))
    spacing = np.linspace(0, 1, channels) if even else np.sort(random.uniform(size=channels))
    frequency = 856e6 * (1 + spacing)
    stokes = np.repeat(flux[:, None, None] * [1, 0, 0, 0], channels, axis=1)
    arrays: dict[str, Any] = {f"{kind}_lm": lm, f"{kind}_stokes": stokes}
    arrays |= {"uvw": uvw, "frequency": frequency}
    if kind == "gaussian":
        arrays["gaussian_shape"] = shape
    types = np.array([kind.upper()] * sources)
    flat_spectrum = np.zeros((sources, 1)), np.zeros(sources, bool), np.full(sources, 1e9)

    def peer() -> Any:
        return wsclean_predict(uvw, lm, types, flux, *flat_spectrum, shape, frequency)

    start = time.perf_counter()
    vis = predict(**arrays).numpy()
    first_call = time.perf_counter() - start
    np.testing.assert_allclose(vis[..., 0], peer()[..., 0], rtol=0, atol=1e-9)
    feed = visibility_feed(arrays)
    feed.run()
    timings = race(
        {
            "peer": lambda: len(peer()),
            "predict": lambda: len(predict(**arrays)),
            "feed": lambda: feed.run() or rows,
        }
    )
    terms, base = sources * rows * channels / 1e6, timings["peer"]
    return [
        f"{sources:,} {kind} x {rows:,} x {channels:,}{'' if even else ' uneven'}",
        *(
            f"{terms / t.wall:.0f} ({base.wall / t.wall:.1f}x, {t.cpu:.2f} CPU s)"
            for t in timings.values()
        ),
        f"{first_call:.2f}",
    ]


if __name__ == "__main__":
    print("Million terms/s, where a term is one source x row x channel.\n")
    header = ["Sources x rows x channels", "wsclean_predict", "predict", "visibility_feed"]
    print_table([*header, "First predict, s"], [compare(*problem) for problem in PROBLEMS])
