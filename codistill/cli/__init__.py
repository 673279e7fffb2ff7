"""The command line. Each command is a module with a `Config` and a `run(argv)`.

A command parses its flags before it imports torch, so that help and slips are answered at once.
"""

import io
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from codistill import __version__
from codistill.errors import MEMORY_REMEDY, InputError, did_you_mean, explain, logger
from codistill.options.flags import check_urls, overridden

COMMANDS = {
    "distill": "make a smaller classifier, tagger, cross-encoder, embedder or masked LM",
    "prepare": "turn text into a vocabulary and training shards",
    "train": "pretrain, as one team or several",
    "check": "test and time this machine's devices",
    "compare": "train a recipe alone, by all-reduce, by DiLoCo and by codistillation",
    "report": "draw a run or a comparison",
    "status": "show the teams that meet in an --exchange_dir",
    "cache-teacher": "store a teacher's predictions beside the shards",
    "evaluate": "measure a model on held-out shards",
    "finetune": "fine-tune a model on a labelled task, and measure it",
    "score": "compare models on a folder of tasks, over several seeds",
    "export": "write a folder that transformers loads",
    "inspect": "verify a run's snapshots, or describe shards and find bad ones",
    "fill-mask": "show a model's guesses for masked words",
    "sample-text": "write out the English that ships with Python, to try things on",
}


def main(argv: Sequence[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # A batch job's locale may be plain ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("codistill: %(message)s"))
    logger.addHandler(handler)
    logger.propagate = False
    try:
        # A sentence for fill-mask may begin with any link.
        check_urls([word for word in (name, *rest) if name != "fill-mask" or " " not in word])
        if name in ("-h", "--help"):
            print("usage: codistill COMMAND [--help | ...]\n")
            print("\n".join(f"  {command:15}{about}" for command, about in COMMANDS.items()))
        elif name == "--version":
            print(__version__)
        elif name in COMMANDS:
            if name != "train":  # It has notes of its own, which only one rank prints.
                for note in overridden(rest):
                    logger.warning(note)
            import_module(f"{__name__}.{name.replace('-', '_')}").run(rest)
        else:
            raise InputError(f"unknown command {name}{did_you_mean(name, COMMANDS)}")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        trains = name in ("train", "distill", "compare")
        message = explain(error, MEMORY_REMEDY if trains else "use a smaller batch or model")
        if message is None:
            raise
        logger.error(f"error: {message}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
