"""Picks the tokenizer for a vocabulary file by what the file holds."""

import os
import re

from datalayer.tokenizers.protocol import Builtin
from datalayer.tokenizers.subwords import Subwords
from datalayer.tokenizers.vocabulary import Vocabulary, is_subword_list, read_lines

# How protobuf starts a model: the field of pieces, and in it the first piece's field of text.
_MODEL = re.compile(rb"\n[\x03-\x7f]\n[\x01-\x1f]")


def load_tokenizer(
    path: str | os.PathLike[str], *, add_bos: bool = False, add_eos: bool = True
) -> Builtin:
    """The tokenizer of a SentencePiece model, a tensor2tensor subword file or a plain list."""
    name = os.path.expanduser(path)
    with open(name, "rb") as file:
        head = file.read(4)
    if name.endswith(".model") or _MODEL.match(head):
        from datalayer.tokenizers.sentencepiece import SentencePiece

        return SentencePiece(name, add_bos=add_bos, add_eos=add_eos)
    kind = Subwords if is_subword_list(read_lines(name, "utf-8")) else Vocabulary
    return kind(name, add_bos=add_bos, add_eos=add_eos)
