"""Store what a release writes, for tests/e2e/test_releases.py.

    python tests/releases/record.py CHECKOUT

This runs the code in CHECKOUT, and writes a folder beside this script, named after its commit:

    surface.json    the public signatures, recipes, presets and scripts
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
from contextlib import chdir
from functools import partial
from pathlib import Path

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
    "square": CLASSIC | {"intermediate_size": 64},  # As wide as the vocabulary.
    "modern": CLASSIC | {"model_type": "modernbert", "local_attention": 8},
}
PREPARE = {
    "shards": "--vocab_size 64 --max_seq_length 24 --dupe_factor 2 --test_fraction 0.2",
    "longer": """--vocab_file shards/vocab.txt --max_seq_length 32 --dupe_factor 1 --seed 7
        --whole_word_masking --masked_lm_prob 0.2 --max_predictions_per_seq 5
        --short_seq_prob 0.3 --test_fraction 0.2""",
    "tokens": "--vocab_size 80 --max_seq_length 24 --shard_format tokens --test_fraction 0.2",
}

SMALL = """--config_file classic.json --max_steps 10 --train_batch_size 8 --precision fp32
    --log_freq 1 --eval_steps 5 --num_steps_per_checkpoint 6 --num_workers 0"""
TRAIN = f"--input_file shards {SMALL} --learning_rate 0.02 --warmup_proportion 0.2"
# Weights leave after steps 2, 5 and 8. In `overlap`, the second lot is in flight after step 6.
SWAPS = "--burnin_steps 2 --distillation_steps 3 --online_distillation"
PHASE2 = f"{SWAPS} original --phase2 --input_file longer --max_steps 6"
PEER, IN_FLIGHT = "codistiller.peer.1.", "codistiller.peer.outgoing."


def run(flags, ranks=1, killed_at=8, holds=(), after=None, base=TRAIN):
    """A run that dies as a step begins. `holds` has prefixes of tensors that it must have saved.

    A run that comes `after` a finished one begins in a copy of that one's folder.
    """
    return {
        "flags": f"{base} {flags}",
        "ranks": ranks,
        "killed_at": killed_at,
        "holds": holds,
        "after": after,
    }


RUNS = {
    "no-recipe": run("--input_file shards", base=SMALL),
    "fast": run("--recipe fast --input_file tokens --config_file modern.json", base=SMALL),
    "muon-by-shape": run(
        "--recipe fast --input_file shards --config_file square.json --learning_rate 0", base=SMALL
    ),
    "slow-link": run(
        """--recipe fast --recipe slow-link --input_file tokens --diloco_steps 4
        --diloco_fragments 2""",
        ranks=2,
        holds=("diloco.anchor.",),
        base=SMALL,
    ),
    "preset": run("--recipe quickstart --input_file shards --burnin_steps 2", ranks=2, base=SMALL),
    "text-new": run("--text text.txt --tokenizer tokens --config_file modern.json", base=SMALL),
    "text-continued": run(
        "--text text.txt --init_checkpoint teacher --config_file wide.json", base=SMALL
    ),
    "teams-and-teacher": run(f"{SWAPS} overlap --teacher teacher", ranks=2, holds=(IN_FLIGHT,)),
    "teacher-reversed": run("--teacher teacher --distillation_loss reverse_kl"),
    "diloco": run("--diloco_steps 4 --ema_decay 0.9", ranks=2, holds=("diloco.velocity.",)),
    "cached-top-k": run("--teacher_cache caches/top-k --teacher_temperature 2"),
    "nvidia": run("--input_dir shards --learning_rate 0.02", ranks=2, base=SMALL),
    "phase2": run(PHASE2, ranks=2, killed_at=14, holds=(PEER,), after="phase1"),
    "no-snapshot-yet": run("", killed_at=4),
}
CACHES = {"top-k": "--top_k 4 --temperature 2"}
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
    for made in ("model", "shards"):
        shutil.rmtree(folder / made, ignore_errors=True)
    os.renames(folder, "expected" / folder)


def record_inputs():
    from conftest import documents, write_documents

    write_documents(Path("text.txt"), documents(14))
    for name, config in CONFIGS.items():
        Path(f"{name}.json").write_text(json.dumps(config))
    for name, flags in PREPARE.items():
        codistill(f"prepare text.txt {flags} --output_dir {name}")
    finished = f"train {TRAIN} --num_steps_per_checkpoint 10"
    train(f"{finished} --config_file wide.json --output_dir teacher")
    train(f"{finished} {SWAPS} original --output_dir phase1", ranks=2)
    for name, flags in CACHES.items():
        place = f"--input_file shards --output_dir caches/{name}"
        codistill(f"cache-teacher teacher {place} --precision fp32 {flags}")


def record_run(name, flags, ranks, killed_at, holds, after):
    from safetensors.numpy import load_file

    folder = Path("runs", name)
    command = one_line(f"train {flags} --output_dir {folder}")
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
    record_inputs()
    commands = {
        "runs": {name: record_run(name, **each) for name, each in RUNS.items()},
        "exchange": record_exchange(),
        "compare": record_comparison(),
    }
    Path("expected/evaluation.json").write_text(
        codistill("evaluate phase1 --team 1 --input_file shards")
    )
    codistill("export phase1 --team 1 --output_dir expected/export")
    return commands


def record_surface(checkout):
    from signatures import public_api

    scripts = [
        *checkout.glob("launch/*"),
        *checkout.glob("data/*"),
        checkout / "run_pretraining.py",
    ]
    return {
        "api": public_api(),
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
