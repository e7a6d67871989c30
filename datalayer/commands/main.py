"""Runs a command, and turns its failures into messages.

A command is a module whose docstring is its help, with `define_flags(flags)` and
`run(flags, arguments)`. Only the one that is asked for is imported.
"""

import importlib
import io
import logging
import os
import re
import signal
import sys
import textwrap
from collections.abc import Sequence

from absl import flags as absl_flags

from datalayer.base.errors import suggest
from datalayer.commands.terminal import printable

_COMMANDS = {
    "preview": "Show the batches that a corpus will give, and how to waste less.",
    "vocab": "Train a SentencePiece model.",
    "prepare": "Write a corpus as TFRecord shards.",
    "cache": "List or clear the cache.",
}
_HELP_FLAGS = {"-h", "-help", "--help", "--helpfull", "--helpshort"}
_FAILED, _MISUSED = 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `datalayer COMMAND ...`, given the words after `datalayer`. Returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter())
    logging.getLogger("datalayer").addHandler(handler)
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more as it exits, which would fail in the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _complain(place + error.strerror if error.strerror else str(error), _FAILED)
    except (ValueError, ImportError) as error:
        return _complain(str(error), _FAILED)
    finally:
        logging.getLogger("datalayer").removeHandler(handler)


def _dispatch(words: list[str]) -> int:
    if not words:
        print(_overview(), file=sys.stderr)
        return _MISUSED
    name, *rest = words
    if name == "help" or name in _HELP_FLAGS:
        if rest:
            return _dispatch([rest[0], "--help"])
        print(_overview())
        return 0
    if name not in _COMMANDS:
        hint = suggest(name, _COMMANDS) or f" The commands are {', '.join(_COMMANDS)}."
        return _complain(f"There is no command {name!r}.{hint}", _MISUSED)

    command = importlib.import_module(f"datalayer.commands.{name}")
    flags = absl_flags.FlagValues()
    command.define_flags(flags)
    end = rest.index("--") if "--" in rest else len(rest)
    if _HELP_FLAGS.intersection(rest[:end]):
        print(f"{(command.__doc__ or '').strip()}\n\n{_flag_help(flags)}")
        return 0
    try:
        arguments = flags([name, *map(_with_underscores, rest[:end]), *rest[end:]])[1:]
    except absl_flags.Error as error:
        return _complain(f"{error} (see `datalayer {name} --help`)", _MISUSED)
    command.run(flags, arguments)
    return 0


def _with_underscores(word: str) -> str:
    """Spells --max-tokens as --max_tokens and --no-eos as --noeos, leaving any value as it is."""
    return re.sub(
        r"^--(?:(no)-)?([\w-]+)", lambda m: f"--{m[1] or ''}{m[2].replace('-', '_')}", word
    )


def _overview() -> str:
    commands = "".join(f"  {name:9}{summary}\n" for name, summary in _COMMANDS.items())
    return (
        f"Usage: datalayer COMMAND [FILES] [FLAGS]\n\n{commands}\n"
        "`datalayer COMMAND --help` gives a command's flags."
    )


def _flag_help(flags: absl_flags.FlagValues) -> str:
    lines = ["Flags:"]
    for name in flags:
        flag = flags[name]
        if name != flag.name:  # A short name.
            continue
        # absl appends a second line to the help of a flag that may be repeated.
        text = (flag.help or "").split(";\n")[0]
        if flag.boolean:
            name = f"[no]{name}" if flag.default else name
        elif flag.default not in (None, "", []):
            text += f" Default: {flag.default}."
        lines += textwrap.wrap(
            text, 100, initial_indent=f"  --{name} ".ljust(22), subsequent_indent=" " * 22
        )
    return "\n".join(lines)


def _complain(message: str, status: int) -> int:
    print(f"datalayer: {printable(message)}", file=sys.stderr)
    return status


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(record.getMessage())
