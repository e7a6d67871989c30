import numpy as np
import pytest
import tensorflow as tf
from africanus.model.coherency import convert
from africanus.model.shape import gaussian
from africanus.rime import phase_delay, predict_vis

from datalayer.visibility import chi_squared, predict

C = 299_792_458.0


def only(problem, *prefixes):
    return {k: v for k, v in problem.items() if k.startswith(("uvw", "frequency", *prefixes))}


@pytest.mark.parametrize(
    ("feeds", "names"), [("linear", "XX XY YX YY"), ("circular", "RR RL LR LL")]
)
def test_it_agrees_with_africanus(problem, feeds, names):
    uvw, frequency, terms = problem["uvw"], problem["frequency"], []
    for kind in ("point", "gaussian"):
        k = phase_delay(problem[f"{kind}_lm"], uvw, frequency, convention="casa")
        if kind == "gaussian":
            k = k * gaussian(uvw, frequency, problem["gaussian_shape"])
        brightness = convert(problem[f"{kind}_stokes"], list("IQUV"), names.split())
        terms.append((k[..., None] * brightness[:, None]).reshape(*k.shape, 2, 2))
    gains = problem["gains"].reshape(5, 6, 3, 2, 2)
    expected = predict_vis(
        *(problem[name] for name in ("time_index", "antenna1", "antenna2")),
        source_coh=np.concatenate(terms),
        die1_jones=gains,
        die2_jones=gains,
    )
    vis = predict(feeds=feeds, **{k: v for k, v in problem.items() if "sersic" not in k})
    np.testing.assert_allclose(vis, expected.reshape(30, 3, 4), rtol=0, atol=1e-9)


def test_a_sersic_source_is_the_fourier_sum_of_its_image(problem):
    """An exponential disc, sheared so that positive e1 stretches it along l."""
    e1, e2, radius = 0.3, -0.2, 1e-5
    axis = np.linspace(-30, 30, 1201) * radius
    east, north = np.meshgrid(axis, axis, indexing="ij")
    distance = np.hypot((1 - e1) * east - e2 * north, (1 + e1) * north - e2 * east)
    image = np.exp(-distance / radius)
    uvw, frequency = problem["uvw"] * [1, 1, 0], problem["frequency"]
    u, v = (
        np.exp(2j * np.pi / C * uvw[:, i, None, None] * np.outer(frequency, axis)) for i in (0, 1)
    )
    expected = ((u @ image) * v).sum(axis=2) / image.sum()
    vis = predict(
        uvw=uvw,
        frequency=frequency,
        sersic_lm=np.zeros((4, 2)),
        sersic_stokes=np.tile([0.25, 0, 0, 0], (4, 3, 1)),
        sersic_shape=[[e1, e2, radius]] * 4,
    )
    assert abs(expected).min() < 0.2
    np.testing.assert_allclose(vis[..., 0], expected, atol=2e-5)


def test_gradients_agree_with_finite_differences(problem):
    random = np.random.default_rng(2)
    observed, weight = random.normal(size=(30, 3, 4)) + 1j, random.uniform(size=(30, 3, 4))
    flag = random.uniform(size=(30, 3, 4)) < 0.2
    flag[23:] = True
    observed[flag] = weight[flag] = np.nan
    inputs = {**problem, "gains": problem["gains"].copy(), "uvw": problem["uvw"].copy()}
    inputs["gains"][4] = inputs["uvw"][23] = np.nan

    def loss(**changed):
        return chi_squared(predict(**inputs | changed), observed, weight, flag)

    variables = {k: tf.Variable(v) for k, v in inputs.items() if v.dtype.kind in "fc"}
    with tf.GradientTape() as tape:
        value = loss(**variables)
    vis = predict(**inputs).numpy()
    assert np.isnan(vis[23:]).all()
    np.testing.assert_allclose(value, (weight * abs(vis - observed) ** 2)[~flag].sum())
    for name, gradient in tape.gradient(value, variables).items():
        size = 1e-5 if name.endswith(("stokes", "gains", "shape")) else 1e-7
        step = np.nan_to_num(inputs[name]) * random.normal(size=inputs[name].shape) * size
        difference = (loss(**{name: inputs[name] + step}) - loss(**{name: inputs[name] - step})) / 2
        slope = np.vdot(tf.convert_to_tensor(gradient), step).real
        assert slope == pytest.approx(float(difference), rel=1e-5), name


def test_plain_python_values_keep_their_digits():
    vis = predict(
        uvw=[[1000.1, 0, 0]], frequency=[C], point_lm=[[0.1, 0]], point_stokes=[[[2, 0, 0, 0]]]
    )
    np.testing.assert_allclose(
        vis[0, 0], np.exp(0.02j * np.pi) * np.array([2, 0, 0, 2]), atol=1e-12
    )


def test_weights_by_row_are_not_broadcast_along_the_wrong_axis():
    with pytest.raises(ValueError, match=r"weight has shape \[4, 4\]"):
        chi_squared(np.ones((4, 4, 4)), np.zeros((4, 4, 4)), np.ones((4, 4)))


def test_no_sources_give_zeros_and_no_rows_give_nothing(problem):
    point = only(problem, "point")
    empty = {name: value[:0] if "point" in name else value for name, value in point.items()}
    for inputs in (only(problem), empty):
        np.testing.assert_array_equal(predict(**inputs), np.zeros((30, 3, 4)))
    assert predict(**point | {"uvw": np.zeros((0, 3))}).shape == (0, 3, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"point_stokes": np.ones((4, 4))}, r"point_stokes has shape \[4, 4\].*point=4, chan=3, 4"),
        ({"gaussian_shape": None}, "also needs gaussian_shape"),
        ({"antenna2": None}, "also needs antenna2"),
        ({"gain": 1}, "Did you mean 'gains'"),
        ({"feeds": "round"}, "not a kind of feeds"),
        ({"point_lm": np.ones((4, 2))}, "in point_lm must be below 1"),
        ({"sersic_shape": np.ones((4, 3))}, "in sersic_shape must be below 1"),
    ],
)
def test_bad_inputs_are_named(problem, change, message):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        predict(**problem | change)
