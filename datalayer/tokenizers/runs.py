"""Encodes many words as a few texts, since SentencePiece spends more on a text than on a word."""

import numpy as np
from numpy.typing import NDArray

from datalayer.tokenizers.protocol import Encoder
from datalayer.tokenizers.ragged import Ids, Texts

_WORDS_IN_A_RUN = 64
# The first bytes of characters that no stock normalizer deletes or turns into a space.
_LASTING = np.zeros(256, np.bool_)
_LASTING[np.r_[0x21:0x7F, 0xC3:0xE1, 0xE4:0xEE, 0xF0]] = True


def encode_in_runs(encode: Encoder, opens_a_word: NDArray[np.bool_], words: Texts) -> Ids:
    """The ids of `words`, which lie end to end.

    `opens_a_word` marks the pieces that start with U+2581. Every word in a run gives at least one.
    So a run with as many of them as it has words is cut at them, and the words of any other run
    are encoded again, one by one.
    """
    letters = np.frombuffer(words.data, np.uint8)
    alone = ~_LASTING[letters[words.starts]]
    # A space of its own, or U+2581, could merge with the one that follows the word.
    spaces = (letters == 0x20) | (letters == 0x96) & (np.roll(letters, -1) == 0x81)
    alone[np.searchsorted(words.stops, np.flatnonzero(spaces), "right")] = True
    breaks = alone | np.roll(alone, 1)
    breaks[::_WORDS_IN_A_RUN] = True
    firsts = np.flatnonzero(breaks)
    sizes = np.diff(firsts, append=words.size)
    lasts = firsts + sizes - 1
    spaced = np.insert(letters, words.stops, 0x20).tobytes()
    runs = encode(Texts(spaced, words.starts[firsts] + firsts, words.stops[lasts] + lasts))

    openings = np.flatnonzero(opens_a_word[runs.values])
    counts = np.diff(np.searchsorted(openings, runs.offsets))
    cut = (counts == sizes) & (sizes > 1)
    offsets = runs.offsets[:-1].repeat(sizes)
    offsets[cut.repeat(sizes)] = openings[cut.repeat(counts)]
    ids = Ids(runs.values, np.append(offsets, len(runs.values)))
    again = np.flatnonzero((~cut & (sizes > 1)).repeat(sizes))
    if not len(again):
        return ids
    return ids.replaced(again, encode(Texts(words.data, words.starts[again], words.stops[again])))
