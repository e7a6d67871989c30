"""A plain list of tokens, for text that is already split."""

import os
import re
from pathlib import Path
from typing import Any

from datalayer.base.errors import DataError
from datalayer.tokenizers.protocol import Builtin, Encoder

# Other white space, such as a no-break space or U+2028, is part of a token.
_TOKENS = re.compile(r"(?:[^ \t\n\r]+|\r(?!\n))++")
_SPECIALS = {
    "pad": ("<pad>", "<blank>", "[pad]"),
    "unk": ("<unk>", "[unk]"),
    "bos": ("<s>", "<bos>", "[bos]"),
    "eos": ("</s>", "<eos>", "[eos]"),
}


def read_lines(path: str, encoding: str) -> list[str]:
    """The lines of a vocabulary file. Only LF ends one, and blank ones at the end do not count."""
    contents = Path(path).expanduser().read_bytes()
    try:
        text = contents.decode(encoding)
    except UnicodeError as error:
        at = getattr(error, "start", 0)
        line = contents[:at].decode(encoding, "replace").count("\n") + 1
        raise DataError(
            f"{path}, line {line}: byte {contents[at]:02X} is not {encoding}. Name the encoding, "
            'as in encoding="latin-1". If this is a SentencePiece model, use SentencePiece.'
        ) from error
    lines = [line.removesuffix("\r") for line in text.removeprefix("\ufeff").split("\n")]
    while lines and not lines[-1].strip(" \t"):
        lines.pop()
    if not lines:
        raise DataError(f"{path} is empty. A vocabulary has one token on each line.")
    if len(lines) == 1 and "\r" in lines[0]:
        raise DataError(f"{path}: the lines end with CR alone. Save it with LF or CRLF.")
    return lines


def is_subword_list(lines: list[str]) -> bool:
    """Whether the lines are those of a tensor2tensor subword file."""
    return [line.strip("'\"") for line in lines[:2]] == ["<pad>_", "<EOS>_"]


class Vocabulary(Builtin):
    """Splits text at spaces and tabs, and gives each token the number of its line, from 0.

    Anything after a token on its line, such as a count, is ignored. The tokens <pad>, <unk>, <s>
    and </s> are known in any letter case. If the file lacks <unk>, or a BOS or EOS that is to be
    added, it gets the next id after the file's.

    Args:
        path: A file with one token on each line.
        add_bos: Whether to start each sequence with BOS.
        add_eos: Whether to end each sequence with EOS.
        encoding: The file's encoding.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        add_bos: bool = False,
        add_eos: bool = True,
        encoding: str = "utf-8",
    ) -> None:
        self.path = os.fspath(path)
        self._tokens = self._read(encoding)
        folded = {token.lower(): number for number, token in reversed([*enumerate(self._tokens)])}
        found: dict[str, Any] = {}
        for name, needed in ("pad", False), ("unk", True), ("eos", add_eos), ("bos", add_bos):
            found[name] = next((folded[s] for s in _SPECIALS[name] if s in folded), None)
            if needed and found[name] is None:
                found[name] = len(self._tokens)
                self._tokens.append(_SPECIALS[name][0])
        self.pad_id, self.unk_id, self.eos_id, self.bos_id = found.values()
        self.vocab_size = len(self._tokens)
        # A repeated token has its first id. Text that spells the pad token is unknown.
        numbered = reversed([*enumerate(self._tokens)])
        self._ids = {token: number for number, token in numbered if number != self.pad_id}
        super().__init__("\n".join(self._tokens).encode(), add_bos, add_eos)

    def __repr__(self) -> str:
        return f"Vocabulary({self.path!r})"

    def _read(self, encoding: str) -> list[str]:
        lines = read_lines(self.path, encoding)
        if is_subword_list(lines):
            raise DataError(
                f"{self.path} is a tensor2tensor subword file, not a list of whole tokens. Read it "
                "with datalayer.tokenizers.subwords.Subwords."
            )
        tokens = []
        for number, line in enumerate(lines, 1):
            if not (token := _TOKENS.search(line)):
                raise DataError(
                    f"{self.path}, line {number}: the line is blank, so the ids after it are in "
                    "doubt. Remove it, or put a placeholder there to keep the ids."
                )
            tokens.append(token[0])
        return tokens

    def _encode(self, texts: list[str]) -> list[Any]:
        ids, unknown = self._ids, self.unk_id
        return [[ids.get(token, unknown) for token in _TOKENS.findall(text)] for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return " ".join(self._tokens[number] for number in ids)

    def _encoder(self) -> Encoder:
        from datalayer.tokenizers.words import WordEncoder

        return WordEncoder(super()._encoder())
