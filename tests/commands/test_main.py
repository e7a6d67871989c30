import logging
import os
import subprocess
import sys

import pytest

from datalayer.commands import preview
from datalayer.commands.main import main


@pytest.mark.parametrize("name", ["preview", "vocab", "prepare", "cache"])
def test_every_command_is_listed_and_has_help(name, capsys):
    assert main(["--help"]) == 0
    assert f"  {name} " in capsys.readouterr().out
    assert main([name, "--help"]) == 0
    out = capsys.readouterr().out
    assert f"datalayer {name}" in out and "Flags:\n  --" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Usage: datalayer COMMAND"),
        (["prevew"], "Did you mean 'preview'?"),
        (["preview", "--max_token=3"], "Did you mean: max_tokens"),
        (["preview", "--max_tokens=many"], "--max_tokens=many"),
    ],
)
def test_misuse_is_explained(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err


def test_hyphens_work_in_names_and_are_kept_in_values(monkeypatch):
    seen = []
    monkeypatch.setattr(
        preview, "run", lambda f, a: seen.extend([f.max_tokens, f.html, f.add_eos, a])
    )
    words = ["a-b", "--max-tokens", "7", "--html=x-y", "--no-add-eos", "--", "--c-d", "--help"]
    assert main(["preview", *words]) == 0
    assert seen == [7, "x-y", False, ["a-b", "--c-d", "--help"]]


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (ValueError("bad \x1b[2J\x9b\u202eé"), 1, "datalayer: bad \\x1b[2J\\x9b\\u202eé\n"),
        (
            PermissionError(13, "Permission denied", "a\nb"),
            1,
            "datalayer: a\\nb: Permission denied\n",
        ),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_failures_are_one_printable_line(error, status, message, monkeypatch, capsys):
    def fail(flags, arguments):
        logging.getLogger("datalayer").warning("%s", "\x07")
        raise error

    monkeypatch.setattr(preview, "run", fail)
    assert main(["preview"]) == status
    assert capsys.readouterr().err == "\\x07\n" + message


def test_a_closed_pipe_is_quiet():
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "datalayer", "--help"]
    done = subprocess.run(command, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")
