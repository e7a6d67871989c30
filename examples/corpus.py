"""Writes a small parallel corpus: numbers and dates, spelt out in English and in German.

python -m examples.corpus FOLDER
"""

import random
import sys
from pathlib import Path

import tensorflow as tf

EOS = 1
SPECIALS = ["<pad>", "</s>", "<s>", "<unk>"]

# ruff: noqa: SIM905
ONES = (
    "_ one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen".split(),
    "_ ein zwei drei vier fünf sechs sieben acht neun zehn elf zwölf dreizehn vierzehn fünfzehn "
    "sechzehn siebzehn achtzehn neunzehn".split(),
)
TENS = (
    "_ _ twenty thirty forty fifty sixty seventy eighty ninety".split(),
    "_ _ zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig".split(),
)
POWERS = {1000: ("thousand", "tausend"), 100: ("hundred", "hundert")}
MONTHS = (
    "January February March April May June July August September October November December".split(),
    "Januar Februar März April Mai Juni Juli August September Oktober November Dezember".split(),
)
ENGLISH, GERMAN = 0, 1


def spell(number: int, language: int) -> list[str]:
    """The parts of a number. German puts ones before tens: 23 is "drei und zwanzig"."""
    for power, names in POWERS.items():
        if number >= power:
            high, low = divmod(number, power)
            return [*spell(high, language), names[language], *spell(low, language)]
    if number < 20:
        return [ONES[language][number]] if number else []
    tens, ones = [TENS[language][number // 10]], spell(number % 10, language)
    return [*ones, "und", *tens] if ones and language == GERMAN else tens + ones


def sentence_pair(rng: random.Random) -> tuple[list[str], list[str]]:
    """A number or a date, in both languages."""
    if rng.random() < 0.6:
        number = rng.randrange(2, 10 ** rng.randint(3, 5))
        english, german = spell(number, ENGLISH), spell(number, GERMAN)
    else:
        day, month, year = rng.randint(1, 28), rng.randrange(12), rng.randrange(1000, 3000)
        english = [MONTHS[ENGLISH][month], f"{day},", *spell(year, ENGLISH)]
        german = [f"{day}.", MONTHS[GERMAN][month], *spell(year, GERMAN)]
    if german[-1] == "ein":
        german[-1] = "eins"
    return english, german


def write_corpus(folder: Path, train: int = 20_000, dev: int = 200) -> list[str]:
    """Writes train-* and dev-* shards that share no pair, and vocab.txt. Returns its words."""
    rng = random.Random(0)
    pairs: dict[tuple[str, ...], list[str]] = {}
    while len(pairs) < train + dev:
        english, german = sentence_pair(rng)
        pairs[tuple(english)] = german
    examples = rng.sample(list(pairs.items()), len(pairs))
    words = SPECIALS + sorted({word for pair in examples for side in pair for word in side})
    ids = {word: number for number, word in enumerate(words)}

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in words), encoding="utf-8")
    shards = {f"train-{n:05}-of-00004": examples[n:train:4] for n in range(4)}
    for name, members in {**shards, "dev-00000-of-00001": examples[train:]}.items():
        with tf.io.TFRecordWriter(str(folder / name)) as writer:
            for pair in members:
                example = tf.train.Example()
                for key, side in zip(("inputs", "targets"), pair, strict=True):
                    example.features.feature[key].int64_list.value[:] = [*map(ids.get, side), EOS]
                writer.write(example.SerializeToString(deterministic=True))
    return words


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    write_corpus(Path(sys.argv[1]))
