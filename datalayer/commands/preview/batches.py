"""Measures an epoch of a layer's real batches."""

import collections
import dataclasses
import math

import numpy as np

from datalayer.base.progress import progress
from datalayer.layer.layer import DataLayer


@dataclasses.dataclass(frozen=True)
class ShapeCount:
    """How many batches have `shape`, which is (rows, the width of each side)."""

    shape: tuple[int, ...]
    batches: int


@dataclasses.dataclass(frozen=True)
class Batching:
    """One epoch, over all workers.

    Attributes:
        padding: The share of all places, on all sides, that hold padding.
        budget_use: The mean of rows x the wider side's width, over `max_tokens`, if that is set.
        shapes: Each shape that occurs, commonest first.
    """

    batches: int
    steps_per_worker: int
    padding: float
    budget_use: float | None
    shapes: list[ShapeCount]


def measure(layer: DataLayer, scale: float) -> Batching:
    """Reads every worker's batches. Counts are multiplied by `scale`."""
    shapes: collections.Counter[tuple[int, ...]] = collections.Counter()
    names, workers, tokens = layer.names, layer.settings.num_workers, 0
    alone = layer.replace(num_workers=1)
    with progress("Batching", None, " batches") as advance, iter(alone) as batches:
        for batch in batches:
            shapes[len(batch["index"]), *(batch[name].shape[1] for name in names)] += 1
            tokens += sum(int(batch[f"{name}_length"].sum()) for name in names)
            advance(1)
    places = sum(count * rows * sum(widths) for (rows, *widths), count in shapes.items())
    used = sum(count * rows * max(widths) for (rows, *widths), count in shapes.items())
    budget, total = layer.settings.max_tokens, round(shapes.total() * scale)
    return Batching(
        total,
        math.ceil(total / workers),
        1 - tokens / places,
        used / (budget * shapes.total()) if budget else None,
        [ShapeCount(shape, round(count * scale)) for shape, count in shapes.most_common()],
    )


def unknown_rates(layer: DataLayer) -> dict[str, float]:
    """The share of each side's tokens that are unknown, where its tokenizer has such an id."""
    ids = {
        n: s.unk_id for n, s in zip(layer.names, layer.sides, strict=True) if s.unk_id is not None
    }
    unknown, tokens = dict.fromkeys(ids, 0), dict.fromkeys(ids, 0)
    for batch in layer.replace(num_workers=1) if ids else ():
        for name, unk_id in ids.items():
            if unk_id != layer.pad_id:  # No real token is the pad id.
                unknown[name] += int(np.count_nonzero(batch[name] == unk_id))
            tokens[name] += int(batch[f"{name}_length"].sum())
    return {name: unknown[name] / max(tokens[name], 1) for name in ids}
