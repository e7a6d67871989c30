"""What a format offers so that it can be converted: its examples, in blocks."""

import abc
import dataclasses
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

from datalayer.base.errors import DataError
from datalayer.sources.files import is_remote
from datalayer.sources.streams import compression_of, read_head
from datalayer.tokenizers.ragged import Ids, Texts

Column = Texts | Ids

FEATURES = ("inputs", "targets")


class Mark(NamedTuple):
    """A place between two examples.

    Attributes:
        done: About how many stored bytes come before it.
        number: How many lines or records come before it.
        offsets: Where to read on from in each file, if the reader is seekable.
    """

    done: int = 0
    number: int = 0
    offsets: tuple[int, ...] = (0, 0)


class Records(NamedTuple):
    """Regular records, frames included."""

    data: memoryview
    examples: int


class Block(NamedTuple):
    """Some examples, cut out but not yet parsed, so that any thread can do the costly part.

    Attributes:
        end: Where the next block starts.
        parse: Gives a column for each side, or else records that need no change.
    """

    end: Mark
    parse: Callable[[], list[Column] | Records]


@dataclasses.dataclass(frozen=True)
class Reader(abc.ABC):
    """Reads one file, or aligned ones. The fields are JSON values, and go into the cache's key.

    Attributes:
        files: The files.
        features: The feature that each side is written to.
        tokenized: Whether each side has a tokenizer, and so may hold text.
    """

    files: tuple[str, ...]
    features: tuple[str, ...]
    tokenized: tuple[bool, ...]

    # What messages call an example, and the number that they give to the first.
    unit: ClassVar[str] = "line"
    origin: ClassVar[int] = 1

    @abc.abstractmethod
    def blocks(self, start: Mark, stop: Mark | None) -> Iterator[Block]:
        """The blocks between two marks. Only a seekable reader is given marks of its blocks."""

    def seekable(self) -> bool:
        return not any(is_remote(name) or compression_of(read_head(name)) for name in self.files)

    def marks(self) -> Iterator[Mark]:
        """The places at which a seekable reader can be split, and its end."""
        return (block.end for block in self.blocks(Mark(), None))

    def starts_with_text(self) -> list[bool]:
        """Whether each side of the first example is text and not ids; empty if there is none."""
        for block in self.blocks(Mark(), None):
            columns = block.parse()
            if isinstance(columns, Records):
                return [False, False]
            if columns[0].size:
                return [isinstance(column, Texts) for column in columns]
        return []


def not_int32(place: str, value: object, name: object) -> DataError:
    return DataError(
        f"{place}: {name!r} holds {value}, but ids must fit in an int32. Check that this is the "
        "feature or column of token ids."
    )


def needs_tokenizer(place: str, name: object, text: str) -> DataError:
    return DataError(
        f"{place}: {name!r} holds text ({text[:40]!r}), not ids. Pass "
        "tokenizer=SentencePiece(...) or Vocabulary(...), or --vocab to a command."
    )
