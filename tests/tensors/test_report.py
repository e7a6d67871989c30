import keras
import pytest
import tensorflow as tf

from datalayer import DataLayer
from datalayer.tensors import infer_types
from tests.pairs import random_pairs, write_pairs


def half(*shape):
    return tf.TensorSpec(shape, tf.float16)


def test_the_report_lists_tensors_and_flags_products():
    def model(x, weights):
        return tf.argmax(tf.matmul(x, weights, name="logits"), -1, name="best")

    report = infer_types(model, half(None, 64), half(64, 1003))
    assert report.outputs == tf.TensorSpec([None], tf.int64)
    tensors = {tensor.name: (tensor.op, tensor.dtype, tensor.shape) for tensor in report.tensors}
    assert tensors["logits:0"] == ("MatMul", tf.float16, [None, 1003])
    assert report.summary().splitlines() == [
        "1 of 1 matrix products miss tensor cores.",
        "  logits: MatMul, float16, rows ?, inner 64, columns 1003",
        "    - columns 1003 is not a multiple of 8: pad to 1008",
    ]
    assert "int64 [?]" in str(report)
    assert str(report).endswith(report.summary())


def einsum(equation):
    return lambda *inputs: tf.einsum(equation, *inputs)


@pytest.mark.parametrize(
    ("function", "left", "right", "sizes"),
    [
        (lambda a, b: tf.matmul(a, b, transpose_a=True), (3, 2), (3, 5), [2, 3, 5]),
        (lambda a, b: tf.matmul(a, b, transpose_b=True), (7, 2, 3), (7, 5, 3), [2, 3, 5]),
        (tf.matmul, (7, 2, None), (3, 5), [14, 3, 5]),
        (lambda a, b: tf.tensordot(a, b, 1), (7, 2, 3), (3, 5), [14, 3, 5]),
        (einsum("btd,dhk->bthk"), (7, 2, 3), (3, 4, 6), [14, 3, 24]),
        (einsum("bqhd,bkhd->bhqk"), (7, 2, 9, 3), (7, 5, 9, 3), [2, 3, 5]),
        (einsum("...d,vd->...v"), (7, 2, 3), (5, 3), [14, 3, 5]),
        (einsum("...ij,...jk->...ik"), (7, 2, 3), (7, 3, 5), [2, 3, 5]),
        (lambda a, b: tf.nn.conv1d(a, b, 1, "SAME"), (8, 8, 3), (2, 3, 5), [3, 5]),
    ],
)
def test_the_dimensions_of_each_kind_of_product(function, left, right, sizes):
    (product,) = infer_types(function, half(*left), half(*right)).products
    assert list(product.dimensions.values()) == sizes


def test_element_wise_einsums_and_unknown_ranks_are_not_flagged():
    assert not infer_types(einsum("ab,ab->ab"), half(3, 3), half(3, 3)).products
    unknown = tf.TensorSpec(None, tf.float16)
    report = infer_types(tf.matmul, unknown, unknown)
    assert (len(report.products), report.misses) == (1, ())


@pytest.mark.parametrize(
    ("dtype", "multiple", "problem"),
    [
        (tf.float16, 8, None),
        (tf.bfloat16, 8, None),
        (tf.float16, 64, "rows 8 is not a multiple of 64"),
        (tf.int8, 8, "rows 8 is not a multiple of 16"),
        (tf.float32, 8, "float32 is not a tensor-core dtype"),
        (tf.float64, 8, "float64 is not a tensor-core dtype"),
    ],
)
def test_dtypes_and_their_multiples(dtype, multiple, problem):
    def product(x):
        return tf.matmul(x, x, output_type=tf.int32 if dtype == tf.int8 else None)

    report = infer_types(product, tf.TensorSpec([8, 8], dtype), multiple=multiple)
    assert problem in report.summary() if problem else not report.misses


def test_products_inside_calls_loops_and_branches_are_found():
    def project(size):
        return lambda x: tf.reduce_sum(x @ tf.ones([8, size], tf.float16))

    def model(x, choice):
        return [
            tf.function(project(1))(x),
            tf.map_fn(lambda _: tf.function(project(2))(x), x),
            tf.cond(choice > 0, lambda: project(3)(x), lambda: project(4)(x)),
            tf.switch_case(choice, [lambda: project(5)(x), lambda: project(6)(x)]),
        ]

    report = infer_types(model, half(8, 8), tf.TensorSpec([], tf.int32))
    assert sorted(p.dimensions["columns"] for p in report.misses) == [1, 2, 3, 4, 5, 6]
    assert len({tensor.name for tensor in report.tensors}) == len(report.tensors)


def test_a_keras_model_with_an_odd_vocabulary():
    def model(vocabulary):
        return keras.Sequential(
            [
                keras.layers.Embedding(vocabulary, 16, dtype="mixed_float16"),
                keras.layers.GRU(16, return_sequences=True, dtype="mixed_float16"),
                keras.layers.Dense(vocabulary, dtype="mixed_float16"),
            ]
        )

    ids = tf.TensorSpec([None, None], tf.int32)
    report = infer_types(model(101), ids)
    assert any("while" in product.name for product in report.products)
    assert [product.dimensions["columns"] for product in report.misses] == [101]
    assert not infer_types(model(104), ids).misses


@pytest.mark.parametrize(("multiple", "cut", "misses"), [(8, 0, 0), (8, 1, 1), (1, 0, 1)])
def test_a_layer_stands_for_its_batches_whose_sizes_vary(tmp_path, multiple, cut, misses):
    def attention(batch):
        vectors = tf.one_hot(batch["target"][:, cut:], 16, dtype=tf.float16)
        return tf.matmul(vectors, vectors, transpose_b=True)

    path = write_pairs(tmp_path / "pairs", random_pairs(20))
    report = infer_types(attention, DataLayer(path, pad_to_multiple=multiple))
    assert report.outputs == half(None, None, None)
    assert "target_length:0" in [tensor.name for tensor in report.tensors]
    assert len(report.misses) == misses
    assert ("rows varies with the batch" in report.summary()) == bool(misses)
