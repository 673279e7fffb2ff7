"""Help, and the plain names for stored choices."""

import re
import shlex
import subprocess
import sys

import pytest
from torch import nn

import codistill
from codistill.cli import COMMANDS, main
from codistill.cli.train import parse_train_config
from codistill.config import TrainConfig
from codistill.options.fields import offered

FILES = ["--input_file=a", "--output_dir=b"]


def help_text(capsys, flag):
    with pytest.raises(SystemExit) as stop:
        main(["train", flag])
    assert stop.value.code == 0
    return capsys.readouterr().out


def listed(text):
    return set(re.findall(r"^  --(\w+)", text, re.MULTILINE)) - {"help"}


def test_the_short_help_has_a_valid_example_and_the_long_one_every_flag(capsys):
    short = help_text(capsys, "--help")
    assert 15 < len(listed(short)) < 25 and "--help-all" in short
    examples = re.findall(r"(?m)^  codistill train (.*)", short.replace("\\\n", ""))
    examples.append(f"{examples[-1]} {re.search('Add `(.*)`', short)[1]}")
    assert [parse_train_config(shlex.split(each)).num_teams for each in examples] == [1, 1, 2]
    assert listed(help_text(capsys, "--help-all")) == set(offered(TrainConfig))


def test_help_and_slips_import_nothing_heavy():
    script = f"""
import contextlib, sys
from codistill.cli import main
for command in {list(COMMANDS)}:
    for flag in ("--help", "--lerning_rate=1"):
        with contextlib.suppress(SystemExit):
            main([command, flag])
sys.exit(str({{"torch", "h5py", "numpy", "tokenizers"}} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.endswith("set()\n") and "did you mean --learning_rate?" in done.stderr


def test_plain_names_are_stored_as_the_old_ones():
    def settings(mode, first, second):
        names = f"--online_distillation={mode}", f"--distillation_loss={first}"
        return parse_train_config([*FILES, *names, "--teacher=t", f"--teacher_loss={second}"])

    plain = settings("weights", "forward_kl", "reverse_kl")
    assert plain == settings("original", "cross_entropy", "kl_divergence")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "weights", "delay": 2}, "delay applies only with mode overlap"),
        ({"mode": "logit", "payload": "topk", "loss": "reverse_kl"}, "loss reverse_kl needs"),
        ({"every": 0}, "every must be at least 1, not 0"),
        ({"mode": "swap"}, "mode must be one of none, original"),
    ],
)
def test_the_library_names_its_arguments_and_not_flags(arguments, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        codistill.Codistiller(nn.Linear(1, 1), codistill.Teams(1, 0, 1, 0, None, None), **arguments)
