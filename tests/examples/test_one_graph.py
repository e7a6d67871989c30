import numpy as np
import pytest
import tensorflow as tf

from datalayer import DataLayer
from examples import one_graph
from examples.corpus import write_corpus


def check(losses, flux):
    assert np.mean(losses[-5:]) < 0.6 * losses[0]
    assert flux == pytest.approx(one_graph.TRUE_FLUX, abs=0.01)


def test_the_loss_falls_and_the_flux_is_recovered():
    check(*one_graph.main())


def test_the_same_step_runs_in_a_session(tmp_path):
    write_corpus(tmp_path, train=2000)
    layer = DataLayer(f"{tmp_path}/train-*", max_tokens=1024, epochs=None)
    feed = one_graph.make_feed()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        layer.build_graph()
        feed.build_graph()
        batch = {}
        for side in ("source", "target"):
            batch[side], batch[f"{side}_length"] = layer.input_tensors[f"{side}_tensors"]
        model = one_graph.Model(layer.vocab_size, feed)
        step = tf.function(model.step)(batch, feed.input_tensors)
        session.run([layer.iterator.initializer, feed.iterator.initializer])
        session.run(tf.compat.v1.global_variables_initializer())
        results = [session.run(step) for _ in range(one_graph.STEPS)]
        check([result["loss"] for result in results], session.run(model.flux))
    assert results[-1]["model_vis"].shape == (256, 8, 4)
    assert results[-1]["chi_squared"] == pytest.approx(256 * 8 * 4 * 2 * 0.1**2, rel=0.1)
