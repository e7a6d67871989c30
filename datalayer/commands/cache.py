"""List or clear the cache of converted shards and indexes.

Usage: datalayer cache [--clear]

DATALAYER_CACHE names the folder. Files that datalayer did not write are never touched.
"""

import collections

from absl import flags as absl_flags

from datalayer.base.cache import Cache
from datalayer.commands.terminal import printable


def define_flags(flags: absl_flags.FlagValues) -> None:
    absl_flags.DEFINE_bool("clear", False, "Delete every entry.", flag_values=flags)


def run(flags: absl_flags.FlagValues, arguments: list[str]) -> None:
    if arguments not in ([], ["list"], ["clear"]):
        raise ValueError(f"Unexpected {arguments}. Run `datalayer cache`, or add --clear.")
    cache = Cache()
    clear = flags.clear or arguments == ["clear"]
    entries = cache.clear() if clear else cache.entries()
    sizes: collections.Counter[str] = collections.Counter()
    for entry in entries:
        sizes[entry.label] += entry.size
    for label, size in [] if clear else sorted(sizes.items()):
        print(f"{size / 1e6:12,.1f} MB  {printable(label)}")
    total = f"{len(entries):,} entries, {sizes.total() / 1e6:,.1f} MB"
    print(f"{'Deleted ' * clear}{total}, in {printable(cache.folder)}")
