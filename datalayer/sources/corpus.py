"""What a layer needs from any source."""

import abc
import dataclasses

from datalayer.base.cache import Cache
from datalayer.shards.shard import Shard
from datalayer.tokenizers.protocol import Tokenizer


@dataclasses.dataclass(frozen=True)
class Side:
    """What is known about the ids of one side, from a tokenizer or from a manifest.

    Attributes:
        tokenizer: The tokenizer, if the user gave one.
        fingerprint: A short digest of the tokenizer and its options, or "".
        vocab_size: One more than the largest id that the tokenizer gives.
        pad_id: The tokenizer's own pad id, if it has one.
        bos_id: The id that starts a decoder's input, if the tokenizer has one.
        eos_id: The id that ends a sequence, which truncation keeps.
        blank_length: How many ids blank text gives: the added BOS and EOS. 0 for stored ids.
        unk_id: The id of text that the tokenizer does not know, if it has one.
    """

    tokenizer: Tokenizer | None = None
    fingerprint: str = ""
    vocab_size: int | None = None
    pad_id: int | None = None
    bos_id: int | None = None
    eos_id: int | None = None
    blank_length: int = 0
    unk_id: int | None = None


class Corpus(abc.ABC):
    """Examples of one or two sides, in a fixed order. Corpora can be pickled."""

    @property
    @abc.abstractmethod
    def sides(self) -> tuple[Side, ...]:
        """The source side, then the target side if there is one."""

    @abc.abstractmethod
    def shards(self, sides: int, cache: Cache, threads: int) -> list[Shard]:
        """The first `sides` sides of every example, blank ones too, converted if need be."""

    @abc.abstractmethod
    def sample(self, sides: int, cache: Cache, threads: int) -> tuple[list[Shard], float]:
        """Shards that take seconds to make and index, and the share of the corpus they hold.

        A small corpus gives all of its shards and 1.0. A large one gives examples from all over
        it, and an estimate.
        """
