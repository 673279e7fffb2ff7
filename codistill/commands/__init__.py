"""The command line. Each command is a module with a `run(argv)`, imported when it is asked for."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module

from codistill import __version__
from codistill.errors import InputError, did_you_mean, notice

COMMANDS = {
    "prepare": "turn text into a vocabulary and training shards",
    "train": "pretrain, as one team or several",
    "compare": "train a recipe alone, by all-reduce, by DiLoCo and by codistillation",
    "report": "draw a run or a comparison",
    "cache-teacher": "store a teacher's predictions beside the shards",
    "evaluate": "measure a model on held-out shards",
    "export": "write a folder that transformers loads",
    "inspect": "verify a run's snapshots, or describe shards and find bad ones",
    "fill-mask": "show a model's guesses for masked words",
    "sample-text": "write out the English that ships with Python, to try things on",
}


def main(argv: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # A batch job's locale may be plain ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if name in ("-h", "--help"):
            print("usage: codistill COMMAND [--help | ...]\n")
            print("\n".join(f"  {command:15}{about}" for command, about in COMMANDS.items()))
        elif name == "--version":
            print(__version__)
        elif name in COMMANDS:
            import_module(f"{__name__}.{name.replace('-', '_')}").run(rest)
        else:
            raise InputError(f"unknown command {name}{did_you_mean(name, COMMANDS)}")
    except InputError as error:
        notice(f"error: {error}")
        sys.exit(2)
    except OSError as error:  # A folder that cannot be written, a full disk, and the like.
        notice(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
