"""What a tokenizer must offer."""

from collections.abc import Sequence
from typing import Protocol


class Tokenizer(Protocol):
    """Text to ids and back."""

    def encode(self, texts: list[str]) -> Sequence[Sequence[int]]:
        """The ids of each text."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of one sequence."""
