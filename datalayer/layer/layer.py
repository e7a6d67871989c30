"""The layer: a corpus, settings and a position."""

import copy
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from datalayer.base.cache import Cache
from datalayer.base.errors import DataError
from datalayer.base.state import State, make_state, read_state
from datalayer.batch.chunk import Specs, specs_of
from datalayer.batch.layout import Layout
from datalayer.batch.padding import Batch
from datalayer.layer import inference, torch_loader
from datalayer.layer.adapters import Adapters
from datalayer.layer.reading import BatchIterator
from datalayer.layer.run import NAMES, Counts, open_run
from datalayer.layer.settings import Settings, Transform
from datalayer.plan.geometry import round_up
from datalayer.plan.plan import Position
from datalayer.plan.schedule import EPOCH
from datalayer.sources.corpus import Corpus, Side
from datalayer.sources.files import Files
from datalayer.sources.mixture import Draw, as_corpus, default_pad_id


class DataLayer(Adapters):
    """Batches of a corpus, as a pure function of the data, the options and the step.

    Making a layer converts and indexes the corpus, or finds that work in the cache, and raises
    `DataError` for anything that is wrong with the data. Every iteration starts from the layer's
    position, which only `load_state_dict` moves.

    Args:
        corpus: `TFRecords`, `ParallelText`, `Table` or `Mixture`. Files alone mean TFRecords.
        mode: "train", "eval" or "infer". The last reads no target and keeps blank examples.
        max_tokens: The limit on rows x width, for each side and worker. 4096 unless `batch_size`.
        batch_size: The limit on rows. Filler rows round it up to the multiple.
        max_length: The limit on the ids of either side, EOS included.
        overlong: "drop", "truncate", "error" or, for one side, "split". Given `max_length`,
            "train" drops by default. All else raises.
        pad_to_multiple: What rows and widths are rounded up to.
        pad_id: By default the tokenizer's own, or else its first unused id, or else 0.
        strip_padding: Whether to remove the pad id from both ends of stored examples.
        max_shapes: Keeps to at most this many shapes, chosen to waste least.
        pack: Whether examples share rows of `max_length`, which gives one shape.
        shuffle: By default, only in "train".
        seed: Decides the order.
        epochs: How often the corpus is read. None never ends.
        num_workers: How many workers share the batches.
        worker_id: Which of them this is, from 0.
        threads: By default, one for each core.
        transform: `transform(batch, seed)` replaces each batch. The seed follows from the layer's
            own and from the batch's place in the run.

    Attributes:
        settings: The options, with their defaults filled in.
        step: The steps of the whole run that lie before the layer's position.
    """

    def __init__(
        self,
        corpus: Corpus | Files,
        mode: str = "train",
        max_tokens: int | None = None,
        *,
        batch_size: int | None = None,
        max_length: int | None = None,
        overlong: str | None = None,
        pad_to_multiple: int = 8,
        pad_id: int | None = None,
        strip_padding: bool = False,
        max_shapes: int | None = None,
        pack: bool = False,
        shuffle: bool | None = None,
        seed: int = 0,
        epochs: int | None = 1,
        num_workers: int = 1,
        worker_id: int = 0,
        threads: int | None = None,
        transform: Transform | None = None,
    ) -> None:
        self._options = {n: v for n, v in locals().items() if n in Settings.__dataclass_fields__}
        self.corpus = as_corpus(corpus)
        self.settings = Settings.of(self._options, default_pad_id(self.corpus.sides))
        self._cache = Cache()
        self._run = open_run(self.corpus, self.settings, self._cache)
        self._move(0, Position())
        torch_loader.register(DataLayer)

    def __iter__(self) -> BatchIterator:
        self._refuse_if_distributed()
        return BatchIterator(copy.copy(self), torch_loader.loader_turn(self, self.settings))

    def __len__(self) -> int:
        """The steps that iteration will yield."""
        if self.settings.epochs is None:
            raise TypeError("A layer with epochs=None never ends, so it has no len().")
        return self.step_after(self.settings.epochs) - self.step

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        defaults = {"mode": "train", **(DataLayer.__init__.__kwdefaults__ or {})}
        given = [f", {n}={v!r}" for n, v in self._options.items() if v != defaults.get(n)]
        return f"DataLayer({self.corpus!r}{''.join(given)})"

    def step_after(self, epochs: int) -> int:
        """The step by which so many epochs have been served: `step`, if they have been already."""
        batches = self._run.plan.advance(self._position, None, epochs)[1]
        return self.step + -(-batches // self.settings.num_workers)

    def state_dict(self, step: int) -> State:
        """The position after `step` steps of the whole run, as JSON values.

        Args:
            step: The trainer's global step, which counts on across resumes.
        """
        step = operator.index(step.numpy() if hasattr(step, "numpy") else step)
        if step < self.step:
            raise ValueError(
                f"Step {step} is before the layer's position, step {self.step}. Pass the trainer's "
                "global step, which counts on across resumes."
            )
        known_step, known = self._last if self._last[0] < step else (self.step, self._position)
        workers = self.settings.num_workers
        position, batches = self._run.plan.advance(
            known, (step - known_step) * workers, self.settings.epochs
        )
        if (last := known_step + -(-batches // workers)) < step:
            raise ValueError(
                f"Step {step} is past the end of the run, step {last}. For more, raise epochs."
            )
        self._last: tuple[int, Position] = step, position
        epoch, tick = divmod(position.tick, EPOCH)
        place = {"step": step, "epoch": epoch, "tick": tick, "batch": position.batch}
        return make_state("DataLayer", place, self._run.identity)

    def load_state_dict(self, state: State) -> None:
        """Moves to a saved position. The workers, and the number of epochs, may have changed."""
        place = read_state(state, "DataLayer", self._run.identity)
        position = Position(place["epoch"] * EPOCH + place["tick"], place["batch"])
        epochs = self.settings.epochs
        if epochs is not None and position > (epochs * EPOCH, 0):
            raise DataError(
                f"Cannot resume: the state was saved at step {place['step']}, which is past the "
                f"end of epochs={epochs}. Raise epochs."
            )
        self._move(place["step"], position)

    def replace(self, **options: Any) -> Self:
        """A layer with other options, which shares this one's index where it can.

        It keeps the position, unless the options change the sequence of batches.
        """
        layer = copy.copy(self)
        layer._options = self._options | options
        layer.settings = Settings.of(layer._options, default_pad_id(self.corpus.sides))
        if layer.settings.of_the_plan() == self.settings.of_the_plan():
            layer._move(self.step, self._position)
        else:
            layer._run = open_run(self.corpus, layer.settings, self._cache, like=self._run)
            layer._move(0, Position())
        return layer

    def in_order(self, indexes: Iterable[Any], outputs: Iterable[Any]) -> list[Any]:
        """Puts outputs back in input order: item i is for example i, or None if that was skipped.

        Args:
            indexes: The `index` of every batch of one epoch, from all workers.
            outputs: For each of those batches, an output for every row (and, if packed, segment).
        """
        return inference.in_order(indexes, outputs, self.counts)

    def encode(self, texts: Sequence[str]) -> Batch:
        """One batch whose source has a row for each of `texts`, in order, whatever the budget."""
        return inference.encode_texts(texts, self.sides[0], self.settings)

    def lengths(self) -> NDArray[np.int32]:
        """The ids in each example before any is dropped or cut, as [examples, sides]."""
        return np.concatenate(list(self._run.catalog.example_lengths()))

    @property
    def pad_id(self) -> int:
        return self.settings.pad_id

    @property
    def sides(self) -> tuple[Side, ...]:
        """What is known of the ids of each side that is read."""
        return self._run.sides

    @property
    def names(self) -> tuple[str, ...]:
        """("source",) or ("source", "target")."""
        return NAMES[: len(self.sides)]

    @property
    def vocab_sizes(self) -> tuple[int, ...]:
        """For each side, a multiple that is above the pad id and every other, for an embedding."""
        largest = self._run.catalog.summary.largest_id
        sizes = [
            max(side.vocab_size or 0, self.pad_id + 1, stored + 1, 1)
            for side, stored in zip(self.sides, largest, strict=True)
        ]
        return tuple(round_up(size, self.settings.pad_to_multiple) for size in sizes)

    @property
    def vocab_size(self) -> int:
        """The size of an embedding that the sides share."""
        return max(self.vocab_sizes)

    @property
    def counts(self) -> Counts:
        """How many examples there are, and how many are blank, dropped, truncated or split."""
        return self._run.counts

    @property
    def draws(self) -> list[Draw]:
        """What an epoch takes from each corpus."""
        return self._run.draws

    @property
    def shapes(self) -> list[tuple[int, ...]] | None:
        """With `max_shapes` or `pack`: every (rows, source width, target width) that can occur."""
        shapes = self._run.plan.geometry.fixed_shapes()
        return None if shapes is None else list(map(tuple, shapes.tolist()))

    @property
    def specs(self) -> Specs:
        """The shape, with None for what varies, and the dtype under each key of a batch."""
        specs = specs_of(self._run.decoder.fields, self._run.plan.geometry)
        transform = self.settings.transform
        if transform is None:
            return specs
        if hasattr(transform, "specs"):
            with self.layout.active():
                return transform.specs(specs)
        from_the_start = copy.copy(self)
        from_the_start._move(0, Position())
        with iter(from_the_start) as batches:
            return {key: ((None,) * a.ndim, a.dtype) for key, a in next(batches).items()}

    @property
    def layout(self) -> Layout:
        """How the layer pads, for its transform."""
        return Layout(self.pad_id, self.settings.pad_to_multiple, len(self.shapes or ()))

    def __copy__(self) -> Self:
        layer = object.__new__(type(self))
        vars(layer).update({n: v for n, v in vars(self).items() if not n.startswith("_tf")})
        return layer

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no index. The copy opens its own, and checks that the data is the same."""
        return vars(copy.copy(self)) | {"_run": self.state_dict(self.step)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._run = open_run(self.corpus, self.settings, self._cache)
        read_state(attributes["_run"], "DataLayer", self._run.identity)
        torch_loader.register(DataLayer)

    def _move(self, step: int, position: Position) -> None:
        self.step, self._position = step, position
        # The last position that was worked out, so that the next one need not start over.
        self._last = step, position
