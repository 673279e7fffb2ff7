"""Store what a release writes and accepts, for tests/e2e/test_releases.py.

    python tests/releases/record.py CHECKOUT

This runs the code in CHECKOUT, and writes a folder beside this script, named after its commit:

    surface.json    the public signatures, commands, flags, recipes, presets and scripts
    commands.json   the commands that were run, each in the root of the archive
    files.tar.xz    what they left there. `runs/` has the runs that were killed, and `expected/`
                    has what the release made of the same commands when it was left alone.

A folder is recorded once and never changed. This script reaches into the internals of the latest
release, so it may need adapting for the next one.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from unittest import mock

CLASSIC = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "max_position_embeddings": 32,
    "initializer_range": 0.2,
}
CONFIGS = {
    "classic": CLASSIC,
    "wide": CLASSIC | {"hidden_size": 12},
    "modern": CLASSIC | {"model_type": "modernbert", "local_attention": 8},
}
PREPARE = {
    "shards": "--vocab_size 64 --max_seq_length 24 --dupe_factor 2 --test_fraction 0.2",
    "longer": """--vocab_file shards/vocab.txt --max_seq_length 32 --dupe_factor 1 --seed 7
        --whole_word_masking --masked_lm_prob 0.2 --max_predictions_per_seq 5
        --short_seq_prob 0.3 --test_fraction 0.2""",
    "plain": "--vocab_size 80",
}

TRAIN = """--input_file shards --config_file classic.json --max_steps 10 --train_batch_size 8
    --learning_rate 0.02 --warmup_proportion 0.2 --precision fp32 --log_freq 1 --eval_steps 5
    --num_steps_per_checkpoint 6 --num_workers 0"""
# Weights leave after steps 2, 5 and 8. In `overlap`, the second lot is in flight after step 6.
SWAPS = "--burnin_steps 2 --distillation_steps 3 --online_distillation"
PULL = "--swap_pull 0.5 --swap_precision int8"
PHASE2 = f"{SWAPS} original --phase2 --input_file longer --max_steps 6"
PEER, IN_FLIGHT = "codistiller.peer.1.", "codistiller.peer.outgoing."


def run(flags, ranks=1, killed_at=8, holds=(), after=None):
    """A run that dies as a step begins. `holds` has prefixes of tensors that it must have saved.

    A run that comes `after` a finished one begins in a copy of that one's folder.
    """
    return {"flags": flags, "ranks": ranks, "killed_at": killed_at, "holds": holds, "after": after}


RUNS = {
    "teacher-swap-in-flight": run(
        f"{SWAPS} overlap --teacher teacher --hidden_weight 0.5",
        ranks=2,
        holds=(PEER, IN_FLIGHT, "tutor.projection"),
    ),
    "diloco": run(
        f"{SWAPS} original --diloco_steps 4",
        ranks=2,
        holds=(PEER, "diloco.anchor.", "diloco.velocity."),
    ),
    "pull": run(f"{SWAPS} original {PULL}", ranks=2, holds=(PEER,)),
    "pull-in-flight": run(f"{SWAPS} overlap {PULL}", ranks=2, holds=(PEER, IN_FLIGHT)),
    "cached-hidden-states": run(
        "--teacher_cache caches/hidden --hidden_weight 0.5", holds=("tutor.projection",)
    ),
    "cached-top-k": run("--teacher_cache caches/top-k --teacher_temperature 2"),
    "modern-logits": run(f"{SWAPS} logit --config_file modern.json --dynamic_masking", ranks=2),
    "fp16": run("--precision fp16", holds=("loss_scale.",)),
    "bert-adam-between-rows": run("--optimizer bert_adam --log_freq 4", holds=("meter.",)),
    "phase2-not-begun": run(PHASE2, ranks=2, killed_at=None, after="phase1"),
    "phase2": run(PHASE2, ranks=2, killed_at=14, holds=(PEER,), after="phase1"),
    "no-snapshot-yet": run("", killed_at=4),
}
CACHES = {"hidden": "", "top-k": "--top_k 4 --temperature 2"}
# The fewest flags that select each dialect, so that the snapshot shows its defaults.
DIALECTS = {
    "codistill": "--input_file shards --config_file classic.json",
    "pfnet": "--input_file shards --config_file classic.json --bert_model unused",
    "nvidia": "--input_dir shards --config_file classic.json",
    "mlperf": "--input_dir shards --bert_config_path classic.json",
}
SEPARATE = f"train {TRAIN} {SWAPS} overlap --exchange_dir exchange"
COMPARE = f"compare {TRAIN} {SWAPS} original --output_dir comparison --seeds 1"


def codistill(command, status=0):
    """Run one of the release's commands, and return what it prints."""
    words = [sys.executable, "-m", "codistill", *command.split()]
    done = subprocess.run(words, stdout=subprocess.PIPE, text=True)
    assert done.returncode == status, command
    return done.stdout


def one_line(command):
    return " ".join(command.split())


def train(command, ranks=1, killed_at=None):
    import faults
    import harness

    hook = partial(faults.before_step, killed_at, 0, faults.die) if killed_at else None
    job = harness.Ranks(ranks, harness._train, command.split()[1:], hook)
    if killed_at:
        job.is_killed()
    else:
        job.succeeds()


def keep_as_expected(folder):
    """Move a finished run to `expected/`, without the files that no test compares."""
    *earlier, last = sorted(folder.glob("snapshots/*"))
    for snapshot in earlier:
        shutil.rmtree(snapshot)
    for state in last.glob("*.state.safetensors"):
        state.unlink()
    os.renames(folder, "expected" / folder)


def record_inputs():
    from conftest import documents, write_documents

    write_documents(Path("text.txt"), documents(14))
    for name, config in CONFIGS.items():
        Path(f"{name}.json").write_text(json.dumps(config))
    commands = {
        name: one_line(f"prepare text.txt {flags} --output_dir {name}")
        for name, flags in PREPARE.items()
    }
    for command in commands.values():
        codistill(command)
    finished = f"train {TRAIN} --num_steps_per_checkpoint 10"
    train(f"{finished} --config_file wide.json --output_dir teacher")
    train(f"{finished} {SWAPS} original --output_dir phase1", ranks=2)
    for name, flags in CACHES.items():
        place = f"--input_file shards --output_dir caches/{name}"
        codistill(f"cache-teacher teacher {place} --precision fp32 {flags}")
    return commands


def record_run(name, flags, ranks, killed_at, holds, after):
    from safetensors.numpy import load_file

    folder = Path("runs", name)
    command = one_line(f"train {TRAIN} {flags} --output_dir {folder}")
    if after:
        shutil.copytree(after, folder)
    train(command, ranks)
    keep_as_expected(folder)
    if after:
        shutil.copytree(after, folder)
    if killed_at:
        train(command, ranks, killed_at)
    for prefix in holds:
        state = load_file(max(folder.glob("snapshots/*/team.0.state.safetensors")))
        assert any(key.startswith(prefix) for key in state), f"{name} saved no {prefix}"
    return {"command": command, "ranks": ranks, "after": after}


def record_defaults(dialect, flags):
    folder = Path("defaults", dialect)
    command = f"train {flags} --steps_this_run 1 --output_dir {folder}"
    train(command)
    keep_as_expected(folder)
    for weights in ("expected" / folder).glob("snapshots/*/*.safetensors"):
        weights.unlink()
    return command


def record_exchange():
    """Team 1 publishes its last weights and ends. The command for team 0 is returned."""
    codistill(f"{SEPARATE} --team_index 1 --max_steps 8 --output_dir team1")
    keep_as_expected(Path("team1"))
    return one_line(f"{SEPARATE} --team_index 0 --max_steps 1000000 --output_dir team0")


def record_comparison():
    """The first method is finished, and the second is stopped midway."""
    command = one_line(f"{COMPARE} --test_file longer --methods original alone")
    codistill(command.removesuffix(" alone"))
    codistill(f"{command} --steps_this_run 6", status=2)
    for earlier in Path("comparison").glob("runs/original.1/snapshots/*6"):
        shutil.rmtree(earlier)
    shutil.copytree("comparison", "begun")
    codistill(command)
    os.renames("comparison/comparison.json", "expected/comparison.json")
    shutil.rmtree("comparison")
    os.rename("begun", "comparison")
    return command


def record_files():
    commands = {
        "prepare": record_inputs(),
        "runs": {name: record_run(name, **each) for name, each in RUNS.items()},
        "defaults": {name: record_defaults(name, flags) for name, flags in DIALECTS.items()},
        "exchange": record_exchange(),
        "compare": record_comparison(),
    }
    Path("expected/evaluation.json").write_text(
        codistill("evaluate phase1 --team 1 --input_file shards")
    )
    codistill("export phase1 --team 1 --output_dir expected/export")
    return commands


def parser_of(command):
    """The last parser that a command builds, which is the one that has its own flags."""
    from codistill.commands import main
    from codistill.flags import Parser

    stop = {"autospec": True, "side_effect": SystemExit}
    with (
        mock.patch.object(Parser, "parse_known_intermixed_args", **stop) as parse,
        suppress(SystemExit),
    ):
        main([command])
    return parse.call_args.args[0]


def spellings(action, flag):
    """The flag alone if it is a switch, else with each choice or with one value that it takes."""
    if action.nargs == 0:
        return [flag]
    if action.choices:
        return [f"{flag}={choice}" for choice in action.choices]
    special = {"--recipe": "quickstart", "--train_mlm_accuracy_window_size": "0"}
    if flag in special or action.metavar not in ("N", "X"):
        return [f"{flag}={special.get(flag, 1)}"]
    for value in ("0.5", "1", "64"):
        with suppress(argparse.ArgumentTypeError):
            action.type(value)
            return [f"{flag}={value}"]
    raise ValueError(f"no value suits {flag}")


def command_surface(command):
    from codistill.training import dialects

    actions = [each for each in parser_of(command)._actions if each.dest != "help"]
    required = [
        f"{each.option_strings[0]}=x" if each.option_strings else "x"
        for each in actions
        if each.required
    ]
    if command == "compare":  # It hands every other flag to `train`.
        required.append("--input_file=x")
        actions += [each for each in parser_of("train")._actions if each.dest != "help"]
    trains = command in ("train", "compare")
    actions += dialects._parser()._actions * trains
    flags = {word for a in actions for flag in a.option_strings for word in spellings(a, flag)}
    for theirs, ours in dialects._RENAMED.items() if trains else ():
        flags |= (
            {theirs}
            if "=" in ours
            else {word.replace(ours, theirs) for word in flags if word.startswith(f"{ours}=")}
        )
    return {"required": " ".join(required), "flags": " ".join(sorted(flags))}


def record_surface(checkout):
    from codistill.commands import COMMANDS
    from signatures import public_api

    scripts = [
        *checkout.glob("launch/*"),
        *checkout.glob("data/*"),
        checkout / "run_pretraining.py",
    ]
    return {
        "api": public_api(),
        "commands": {command: command_surface(command) for command in COMMANDS},
        "recipes": sorted(path.stem for path in checkout.glob("bert/*.toml")),
        "presets": sorted(path.stem for path in checkout.glob("bert/*.json")),
        "scripts": {
            str(path.relative_to(checkout)): {"executable": os.access(path, os.X_OK)}
            for path in sorted(scripts)
        },
    }


def archive(target, private):
    """Pack the working folder, with no owner, no date and none of the `private` paths."""
    with tarfile.open(target, "w:xz") as tar:
        for path in sorted(filter(Path.is_file, Path().rglob("*"))):
            content = path.read_bytes()
            assert not any(os.fsencode(each) in content for each in private), f"a path is in {path}"
            entry = tarfile.TarInfo(str(path))
            entry.size = len(content)
            with path.open("rb") as file:
                tar.addfile(entry, file)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a git checkout of the release")
    checkout = parser.parse_args().checkout.resolve()
    ask = ["git", "-C", checkout, "describe", "--always", "--dirty", "--exclude=*"]
    target = Path(__file__).resolve().parent / subprocess.check_output(ask, text=True).strip()
    if target.name.endswith("-dirty"):
        parser.error(f"{checkout} has uncommitted changes, so it is not a release")
    if target.exists():
        parser.error(f"{target} is already recorded")

    sys.dont_write_bytecode = True
    sys.path[:0] = [str(checkout), str(checkout / "tests")]
    os.environ.update(PYTHONPATH=str(checkout), PYTHONDONTWRITEBYTECODE="1", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        records = {"surface": record_surface(checkout), "commands": record_files()}
        target.mkdir()
        archive(target / "files.tar.xz", private=(scratch, checkout, sys.prefix))
    for name, record in records.items():
        (target / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
