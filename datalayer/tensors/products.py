"""The matrix products in a graph, and what keeps each one off tensor cores."""

import dataclasses
import math
from collections.abc import Iterable, Iterator

import tensorflow as tf

from datalayer.plan.geometry import round_up

Factors = tuple[int | None, ...]
"""The sizes of the axes that merge into one dimension of a product. None is an unknown size."""

# The dtypes that tensor cores take, with the multiple that each needs.
_MULTIPLES = {
    **dict.fromkeys(("float16", "bfloat16"), 8),
    **dict.fromkeys(("int8", "uint8", "float8_e4m3fn", "float8_e5m2"), 16),
}
# The attributes that say whether the left and right inputs are transposed.
_TRANSPOSES = {
    **dict.fromkeys(("MatMul", "SparseMatMul"), ("transpose_a", "transpose_b")),
    **dict.fromkeys(("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), ("adj_x", "adj_y")),
}
_CONVOLUTIONS = ("Conv", "Conv2D", "Conv3D", "Conv2DBackpropInput", "Conv3DBackpropInputV2")


@dataclasses.dataclass(frozen=True)
class Product:
    """A matrix product, or a convolution, which runs as one.

    Attributes:
        name: The op's name, after the names of the calls, loops and branches around it.
        op: The op's type.
        dtype: The dtype of its inputs.
        dimensions: "rows", "inner" and "columns" of [rows, inner] x [inner, columns], or a
            convolution's channels. None is a size known only at run time.
        problems: Why it will miss tensor cores. Empty if nothing known stands in the way.
    """

    name: str
    op: str
    dtype: tf.DType
    dimensions: dict[str, int | None]
    problems: tuple[str, ...]

    def __str__(self) -> str:
        sizes = ", ".join(f"{k} {'?' if v is None else v}" for k, v in self.dimensions.items())
        return f"{self.name}: {self.op}, {self.dtype.name}, {sizes}"


def as_product(name: str, op: tf.Operation, multiple: int) -> Product | None:
    """`op` as a product, or None if it is not one."""
    factors = _factors(op)
    if factors is None:
        return None
    dtype = op.inputs[1].dtype
    sizes = {axis: _size(parts) for axis, parts in factors.items()}
    multiple = math.lcm(multiple, _MULTIPLES.get(dtype.name, 1))
    return Product(name, op.type, dtype, sizes, tuple(_problems(dtype, sizes, multiple)))


def _problems(dtype: tf.DType, sizes: dict[str, int | None], multiple: int) -> Iterator[str]:
    if dtype.name not in _MULTIPLES:
        caveat = " (at best it runs as TF32, at half the rate)" if dtype == tf.float32 else ""
        yield f"{dtype.name} is not a tensor-core dtype{caveat}: use float16 or bfloat16"
    for axis, size in sizes.items():
        if size is not None and size % multiple:
            padded = round_up(size, multiple)
            yield f"{axis} {size} is not a multiple of {multiple}: pad to {padded}"


def _size(factors: Factors) -> int | None:
    known = [factor for factor in factors if factor is not None]
    return math.prod(known) if len(known) == len(factors) else None


def _factors(op: tf.Operation) -> dict[str, Factors] | None:
    if op.type in _TRANSPOSES:
        left, right = (_axes(tensor, at_least=2) for tensor in op.inputs)
        flip_left, flip_right = (op.get_attr(name) for name in _TRANSPOSES[op.type])
        rows, inner = left[-2:][:: -1 if flip_left else 1]
        same_inner, columns = right[-2:][:: -1 if flip_right else 1]
        # Against a single matrix, a stack of matrices is one tall matrix.
        stack = left[:-2] if len(right) == 2 else ()
        return {"rows": (*stack, rows), "inner": (inner or same_inner,), "columns": (columns,)}
    if op.type in ("Einsum", "XlaEinsum") and len(op.inputs) == 2:
        return _einsum_factors(op.get_attr("equation").decode(), op.inputs)
    if op.type in _CONVOLUTIONS:
        *_, inputs, outputs = _axes(op.inputs[1], at_least=2)
        return {"input channels": (inputs,), "output channels": (outputs,)}
    return None


def _einsum_factors(equation: str, inputs: Iterable[tf.Tensor]) -> dict[str, Factors] | None:
    operands, result = equation.replace("...", ".").split("->")
    left, right = map(_labelled_axes, operands.split(","), inputs)
    inner = [label for label in left if label in right and label not in result]
    if not inner:  # An outer or element-wise product.
        return None

    def own(axes: dict[str, Factors], other: dict[str, Factors]) -> Factors:
        kept = [label for label in axes if label in result and not other.get(label)]
        return tuple(size for label in kept for size in axes[label])

    return {
        "rows": own(left, right),
        "inner": tuple(_size(left[label]) or _size(right[label]) for label in inner),
        "columns": own(right, left),
    }


def _labelled_axes(labels: str, tensor: tf.Tensor) -> dict[str, Factors]:
    """The sizes under each label, where "." stands for any number of axes."""
    before, dots, after = labels.partition(".")
    axes = _axes(tensor, at_least=len(before + after))
    end = len(axes) - len(after)
    named = zip(before + after, axes[: len(before)] + axes[end:], strict=True)
    sizes: dict[str, Factors] = {label: (size,) for label, size in named}
    return sizes | ({".": axes[len(before) : end]} if dots else {})


def _axes(tensor: tf.Tensor, at_least: int) -> Factors:
    return (None,) * at_least if tensor.shape.rank is None else tuple(tensor.shape)
