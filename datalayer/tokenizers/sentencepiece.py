"""A SentencePiece model."""

import os
from pathlib import Path
from typing import Any

import sentencepiece

from datalayer.base.errors import DataError
from datalayer.tokenizers.protocol import Builtin, Encoder
from datalayer.tokenizers.ragged import Ids

_SPACE = "\u2581"
# The stock rules, none of which looks across a space.
_NORMALIZERS = ("identity", "nfkc", "nfkc_cf", "nmt_nfkc", "nmt_nfkc_cf")


class SentencePiece(Builtin):
    """Gives the ids that SentencePiece itself gives for the model file at `path`.

    Args:
        path: A .model file.
        add_bos: Whether to start each sequence with BOS.
        add_eos: Whether to end each sequence with EOS.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, add_bos: bool = False, add_eos: bool = True
    ) -> None:
        self.path = os.fspath(path)
        contents = Path(path).expanduser().read_bytes()
        self._model = model = sentencepiece.SentencePieceProcessor()
        try:
            model.load_from_serialized_proto(contents)
        except (RuntimeError, ValueError, IndexError) as error:
            raise DataError(
                f"{self.path} is not a SentencePiece model. Pass the .model file, or make one with "
                "`datalayer vocab`. A list of tokens is read by Vocabulary."
            ) from error
        self.vocab_size = model.vocab_size()
        specials = model.pad_id(), model.bos_id(), model.eos_id(), model.unk_id()
        self.pad_id, self.bos_id, self.eos_id, self.unk_id = (
            None if special < 0 else special for special in specials
        )
        super().__init__(contents, add_bos, add_eos)

    def __repr__(self) -> str:
        return f"SentencePiece({self.path!r})"

    def _encode(self, texts: list[Any]) -> list[list[int]]:
        return self._model.encode(texts, num_threads=1) if texts else []

    def _decode(self, ids: list[int]) -> str:
        return self._model.decode(ids) if ids else ""

    def _encoder(self) -> Encoder:
        if not self._words_are_independent():
            return lambda texts: Ids.of(self._encode(texts.split()))
        from datalayer.tokenizers.words import WordEncoder

        return WordEncoder(lambda words: Ids.of(self._encode(words)))

    def _words_are_independent(self) -> bool:
        """Whether a line's ids are always those of its words, one after another.

        Unigram models never qualify: they add scores along the line, and rounding breaks ties.
        """
        from sentencepiece import sentencepiece_model_pb2

        model: Any = sentencepiece_model_pb2.ModelProto.FromString(
            self._model.serialized_model_proto()
        )
        rules, trainer = model.normalizer_spec, model.trainer_spec
        pieces = [piece.piece for piece in model.pieces]
        return (
            trainer.model_type == trainer.BPE
            and not trainer.treat_whitespace_as_suffix
            and rules.name in _NORMALIZERS
            and rules.add_dummy_prefix
            and rules.escape_whitespaces
            and (rules.remove_extra_whitespaces or not rules.precompiled_charsmap)
            and _SPACE in pieces
            and not any(" " in piece or _SPACE in piece.lstrip(_SPACE) for piece in pieces)
        )
