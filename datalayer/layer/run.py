"""Opens a corpus under a layer's settings: indexes it, counts what is kept, and plans it."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from datalayer.base.arrays import Integers
from datalayer.base.cache import Cache
from datalayer.base.errors import DataError
from datalayer.batch.chunk import fields_of
from datalayer.batch.decoding import Decoder
from datalayer.index.catalog import Catalog
from datalayer.index.scan import NO_ID, Reading
from datalayer.layer.settings import Settings
from datalayer.plan.geometry import Geometry, round_up
from datalayer.plan.plan import Plan
from datalayer.plan.random import derive
from datalayer.plan.selection import Census, Selection
from datalayer.sources.corpus import Corpus, Side
from datalayer.sources.mixture import Draw, Mixture, draws_of

NAMES = ("source", "target")

_log = logging.getLogger("datalayer")


class Counts(NamedTuple):
    """What becomes of a corpus's examples. Those that are neither blank nor dropped are kept."""

    examples: int
    blank: int
    dropped: int
    truncated: int
    split: int
    kept: int


@dataclasses.dataclass(frozen=True)
class Run:
    """All that is the same for every worker and every position.

    Attributes:
        identity: What a resume state has to agree with.
        batch_tokens: About how many places a batch has on a side.
    """

    sides: tuple[Side, ...]
    catalog: Catalog
    plan: Plan
    decoder: Decoder
    counts: Counts
    draws: list[Draw]
    identity: dict[str, Any]
    batch_tokens: int


def open_run(corpus: Corpus, settings: Settings, cache: Cache, like: Run | None = None) -> Run:
    """Raises all that is wrong with the data. The index of `like` is shared if it serves."""
    sides = corpus.sides[: 1 if settings.mode == "infer" else 2]
    parts = corpus.corpora if isinstance(corpus, Mixture) else [corpus]
    catalog = _open_catalog(parts, len(sides), settings, cache, like.catalog if like else None)
    blank_lengths = [
        [-1 if settings.mode == "infer" else side.blank_length for side in part.sides[: len(sides)]]
        for part in parts
    ]
    selection = Selection(catalog, blank_lengths, settings.limit, settings.overlong == "drop")
    censuses = [selection.census(number) for number in range(len(parts))]
    histogram = np.sum([census.histogram for census in censuses], axis=0)
    _refuse_overlong(selection, settings, censuses, histogram)
    sizes = [census.kept for census in censuses]
    passes = [Fraction(1)] * len(parts)
    if isinstance(corpus, Mixture) and settings.mode == "train":
        passes = corpus.passes(sizes)
    for part, census, count in zip(parts, censuses, passes, strict=True):
        if count and not census.kept and (settings.mode == "train" or not any(sizes)):
            raise _nothing_left(part, census, settings)

    geometry = Geometry(settings.pad_to_multiple, settings.max_tokens, settings.batch_size)
    geometry = dataclasses.replace(geometry, row_length=settings.limit if settings.pack else None)
    order = settings.max_shapes, settings.seed, settings.shuffle
    plan = Plan(selection, histogram, passes, geometry, *order)
    fields = fields_of(NAMES[: len(sides)], settings.pack)
    data = [(summary.examples, summary.digest) for summary in catalog.summaries]
    identity = {
        "data": f"{catalog.summary.examples} examples with digest {derive(str(data)):016x}",
        "tokenizer": " ".join(side.fingerprint for side in sides).strip() or None,
        "mixture weights": None if set(passes) == {1} else f"{derive(*map(str, passes)):016x}",
    }
    return Run(
        sides,
        catalog,
        plan,
        Decoder(catalog, plan.geometry, fields, settings.limit, _eos_ids(sides, catalog)),
        _count(catalog, censuses, settings),
        draws_of(sizes, passes),
        identity | settings.of_the_plan(),
        _batch_tokens(histogram, settings),
    )


def _open_catalog(
    parts: Sequence[Corpus], sides: int, settings: Settings, cache: Cache, old: Catalog | None
) -> Catalog:
    splits = settings.overlong == "split"
    if splits and sides > 1:
        raise ValueError(
            'overlong="split" is for one side, since the pieces of a pair would not match. '
            'Pass target=None to the corpus, or use "truncate" or "drop".'
        )
    reading = Reading(settings.pad_id, settings.strip_padding, settings.limit if splits else 0)
    if old and (old.sides, old.reading) == (sides, reading):
        return old
    shards = [part.shards(sides, cache, settings.threads) for part in parts]
    return Catalog(shards, sides, reading, cache, settings.threads)


def _refuse_overlong(
    selection: Selection, settings: Settings, censuses: Sequence[Census], histogram: Integers
) -> None:
    if settings.overlong == "error" and any(census.overlong for census in censuses):
        limit = min(settings.limit, settings.widest)
    elif histogram[:, settings.widest + 1 :].any():
        limit = settings.widest
    else:
        return
    catalog = selection.catalog
    if not selection.drop:
        selection = dataclasses.replace(selection, limit=max(catalog.summary.longest))
    for corpus in range(len(censuses)):
        for positions, lengths, _, _ in selection.sweep(corpus):
            for entry, side in np.argwhere(lengths > limit)[:1]:
                where = f"{catalog.place(positions[entry])}: the {NAMES[side]}"
                raise _too_long(where, lengths[entry, side], max(catalog.summary.longest), settings)


def _too_long(what: str, length: int, longest: int, settings: Settings) -> DataError:
    """The error for an example that is over `max_length` or the budget."""
    if settings.max_length and settings.overlong == "error" and length > settings.max_length:
        return DataError(
            f"{what} has {length} ids, which is over max_length={settings.max_length}. Raise "
            f'max_length (the longest has {longest}), or pass overlong="truncate" or "drop".'
        )
    return DataError(
        f"{what} has {length} ids, which cannot fit max_tokens={settings.max_tokens}. Raise "
        f"max_tokens to {round_up(longest, settings.pad_to_multiple)} for the longest, or pass "
        f'max_length={settings.widest} or less, with overlong="truncate" or "drop".'
    )


def _nothing_left(corpus: Corpus, census: Census, settings: Settings) -> DataError:
    if not census.blank + census.overlong:
        return DataError(f"{corpus!r} is empty: it has no examples. Check that it names the files.")
    remedy = 'Raise max_length, or pass overlong="truncate".'
    return DataError(
        f"No example of {corpus!r} is left: {census.blank} are blank, and {census.overlong} are "
        f"over max_length={settings.limit}. {remedy if census.overlong else 'Check the files.'}"
    )


def _count(catalog: Catalog, censuses: Sequence[Census], settings: Settings) -> Counts:
    """Counts and logs what is skipped or cut."""
    examples, blank = catalog.summary.examples, sum(census.blank for census in censuses)
    overlong = sum(census.overlong for census in censuses)
    dropped, truncated = (overlong, 0) if settings.overlong == "drop" else (0, overlong)
    split = 0
    if catalog.reading.piece:
        split = sum(int((lengths > settings.limit).sum()) for lengths in catalog.example_lengths())
    if blank:
        _log.warning("Skipped %d of %d examples that are blank.", blank, examples)
    for verb, count in ("Dropped", dropped), ("Truncated", truncated), ("Split", split):
        if count:
            level = logging.INFO if verb == "Split" else logging.WARNING
            message = "%s %d of %d examples that are longer than %d."
            _log.log(level, message, verb, count, examples, settings.limit)
    return Counts(examples, blank, dropped, truncated, split, examples - blank - dropped)


def _eos_ids(sides: Sequence[Side], catalog: Catalog) -> Integers:
    """Each tokenizer's EOS, or else an id that all of several examples end with."""
    shared = catalog.summary.last_id if catalog.summary.examples > 1 else [NO_ID] * len(sides)
    pairs = zip(sides, shared, strict=True)
    return np.array([last if side.eos_id is None else side.eos_id for side, last in pairs])


def _batch_tokens(histogram: Integers, settings: Settings) -> int:
    if not settings.batch_size:
        return settings.widest
    lengths = np.arange(histogram.shape[1]) + settings.pad_to_multiple
    # Between the mean and the longest, since batches of a fixed size differ widely.
    typical = math.sqrt(np.average(lengths, weights=histogram.sum(axis=0)) * lengths[-1])
    rows = round_up(settings.batch_size, settings.pad_to_multiple)
    return min(settings.widest, rows * (settings.limit if settings.pack else int(typical)))
