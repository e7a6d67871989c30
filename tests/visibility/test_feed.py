import json

import numpy as np
import pytest
import tensorflow as tf  # noqa: F401 - so that the logical devices are set up

from datalayer.visibility import predict, visibility_feed


def gather(feed):
    vis = np.zeros([feed.schema.dims[dim] for dim in ("row", "chan", "corr")], complex)
    parts = []

    def write(descriptor, outputs):
        vis[descriptor["row"], descriptor["chan"]] = outputs["model_vis"]
        parts.append(outputs.get("chi_squared", 0))

    feed.run(write)
    return vis, sum(parts)


def test_results_do_not_depend_on_tiles_lanes_or_workers(problem, logical_cpus):
    random = np.random.default_rng(3)
    flag = random.uniform(size=(30, 3, 4)) < 0.3
    data = {"observed_vis": np.where(flag, np.nan, 1j), "weight": random.uniform(size=flag.shape)}
    expected = predict(feeds="circular", **problem).numpy()
    expected_chi = (data["weight"] * abs(expected - 1j) ** 2)[~flag].sum()
    cut = {"row": 15, "chan": 1, "point": 2, "gaussian": 2, "sersic": 2}
    for team in ([{}], [{"tile": cut, "num_workers": 2, "worker_id": w} for w in (0, 1)]):
        feeds = [
            visibility_feed(
                [problem, data, {"flag": flag}],
                feeds="circular",
                devices=logical_cpus[: len(team)],
                **options,
            )
            for options in team
        ]
        vis, chi = map(sum, zip(*map(gather, feeds), strict=True))
        np.testing.assert_allclose(vis, expected, rtol=0, atol=1e-10)
        assert chi == pytest.approx(expected_chi, rel=1e-10)
    assert len(json.dumps(feeds[0].state_dict(3))) < 1024


def test_an_empty_tile_adds_nothing(problem):
    data = {"observed_vis": np.ones((30, 3, 4), complex)}
    feed = visibility_feed([problem, data], num_workers=2, worker_id=1)
    (outputs,) = map(feed.compute, feed)
    assert (outputs["model_vis"].shape, float(outputs["chi_squared"])) == ((0, 3, 4), 0)


def test_functions_need_their_sizes_and_correlations_one_kind(problem):
    inputs = {"uvw": lambda d: problem["uvw"][d["row"]], "frequency": problem["frequency"]}
    with pytest.raises(ValueError, match=r"Only functions have \['row'\]"):
        visibility_feed(inputs)
    for codes, feeds in ([1], None), ([5, 12], None), ([5, 8], "linear"):
        with pytest.raises(ValueError, match="correlation types"):
            visibility_feed(inputs | {"corr_type": np.int32(codes)}, feeds=feeds, dims={"row": 30})
