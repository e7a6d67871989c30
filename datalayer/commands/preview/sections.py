"""A survey in words and tables, which the terminal and the page both show."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from datalayer.commands.preview.survey import Choice, Survey

_LISTED_SHAPES = 8
_EXAMPLE_CHARACTERS = 300

Count = Callable[[int], str]


@dataclasses.dataclass(frozen=True)
class Section:
    """A title, some sentences, and a table whose first row is its header."""

    title: str
    lines: list[str]
    table: list[list[str]] = dataclasses.field(default_factory=list)


def notices(found: Survey) -> list[str]:
    """What the reader must know before any figure."""
    lines = []
    if found.estimated:
        lines.append(
            f"This is a sample of {found.examples_read:,} examples, so all figures are estimates, "
            "and ~ marks counts that are scaled up. Rare faults and the longest examples may be "
            "missed. --full reads everything."
        )
    if found.refusal:
        nearest = _as_options({key: found.settings[key] for key in ("max_length", "overlong")})
        lines.append(f"A layer refuses these settings, so this shows {nearest}. {found.refusal}")
    return lines + found.warnings


def counter(found: Survey) -> Count:
    """Formats counts, marking them if they are estimates."""
    return ("~{:,}" if found.estimated else "{:,}").format


def corpus(found: Survey) -> Section:
    count, counts, settings = counter(found), found.counts, found.settings
    limit = f"max_length={settings['max_length']}" if settings["max_length"] else "the budget"
    fates = [f"{count(counts['kept'])} kept", f"{count(counts['blank'])} blank and skipped"]
    for fate in ("dropped", "truncated", "split"):
        if counts[fate]:
            share = counts[fate] / counts["examples"]
            fates.append(f"{count(counts[fate])} ({share:.2%}) {fate} as over {limit}")
        elif fate == "dropped":
            fates.append(f"{count(0)} dropped")
    rows = [
        [
            part.name,
            f"{'~' * (part.share_read < 1)}{part.examples:,}",
            f"{part.share:.1%}",
            f"{'~' * found.estimated}{part.passes:,.2f}",
        ]
        for part in found.corpora
    ]
    table = [["mixture", "examples", "share", "passes per epoch"], *rows] if len(rows) > 1 else []
    return Section("Corpus", [f"{count(counts['examples'])} examples: {', '.join(fates)}."], table)


def lengths(found: Survey) -> Section:
    table = [["", "tokens", "mean", "min", "median", "95%", "99%", "max", "unknown"]]
    for name, side in found.lengths.items():
        quantiles = (f"{n:,}" for n in (side.min, side.median, side.p95, side.p99, side.max))
        unknown = f"{found.unknown_rate[name]:.2%}" if name in found.unknown_rate else "-"
        table.append([name, counter(found)(side.tokens), f"{side.mean:.1f}", *quantiles, unknown])
    lines = []
    if ratio := found.length_ratio:
        lines = [
            f"Length ratio, target over source: median {ratio.median:.2f}, and 90% of pairs from "
            f"{ratio.p5:.2f} to {ratio.p95:.2f}. {ratio.outliers:.1%} are over twice the median "
            "or under half of it."
        ]
        if ratio.correlation is not None:
            lines[0] += f" The lengths' correlation is {ratio.correlation:.2f}."
    return Section("Lengths", lines, table)


def batches(found: Survey) -> Section:
    count, batching, settings = counter(found), found.batching, found.settings
    shown = ("max_tokens", "batch_size", "max_length", "max_shapes", "pack", "pad_to_multiple")
    options = {key: settings[key] for key in shown if settings[key]}
    workers = settings["num_workers"]
    waste = f"Padding is {batching.padding:.1%}"
    if batching.budget_use is not None:
        waste += f", and budget use is {batching.budget_use:.1%}"
    lines = [
        _as_options(options | {"pad_id": settings["pad_id"]}),
        f"An epoch has {count(batching.batches)} batches, which is "
        f"{count(batching.steps_per_worker)} steps per worker with num_workers={workers}.",
        f"{waste}.",
    ]
    table = [[f"shape (rows x {' x '.join(found.lengths)})", "batches"]]
    listed, others = batching.shapes[:_LISTED_SHAPES], batching.shapes[_LISTED_SHAPES:]
    table += [[" x ".join(map(str, item.shape)), count(item.batches)] for item in listed]
    if others:
        table.append([f"{len(others):,} more", count(sum(item.batches for item in others))])
    return Section("Batches", lines, table)


def advice(found: Survey) -> Section:
    def row(choice: Choice) -> list[str]:
        name = f"{choice.name}: {_as_options(choice.options)}" if choice.options else choice.name
        if not (result := choice.batching):
            return [name, "-", "-", "-"]
        steps = counter(found)(result.steps_per_worker)
        return [name, f"{result.padding:.1%}", f"{len(result.shapes):,}", steps]

    lines = [f"Cannot use {c.name} batches: {c.refusal}" for c in found.advice if c.refusal]
    if usable := {choice.name: choice.batching for choice in found.advice if choice.batching}:
        best = min(usable, key=lambda name: usable[name].padding)
        lines.append(f"Least padding: {best}. Under XLA, each shape costs a compilation.")
    header = ["", "padding", "shapes", "steps per epoch"]
    return Section("Advice", lines, [header, *map(row, found.advice)])


def examples(found: Survey) -> list[list[tuple[str, str]]]:
    """For each example, each side's label and its text, or else its ids."""

    def shown(side: Mapping[str, Any]) -> str:
        text = " ".join(map(str, side["ids"])) if side["text"] is None else side["text"]
        return text if len(text) <= _EXAMPLE_CHARACTERS else f"{text[:_EXAMPLE_CHARACTERS]}..."

    return [
        [(f"{name} ({len(side['ids'])})", shown(side)) for name, side in example.items()]
        for example in found.examples
    ]


def _as_options(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())
