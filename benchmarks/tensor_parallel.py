"""Each rank's peak memory with and without --tensor_parallel all, beside the dry run's estimate.

It needs 9 GiB of memory and 9 GiB of disk.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from estimates import COMMAND, estimated, peak_memories

VOCABULARY, HEADS = 2048, {"num_attention_heads": 16}
TEACHER = {"hidden_size": 2048, "num_hidden_layers": 20, "intermediate_size": 8192}
STUDENTS = {
    "small": {"hidden_size": 128, "num_hidden_layers": 2, "intermediate_size": 512},
    "large": {"hidden_size": 1024, "num_hidden_layers": 16, "intermediate_size": 4096},
}
COMMON = "--learning_rate=1e-4 --train_batch_size=2 --precision=fp32 --num_workers=0 --log_freq=1"
SPLIT = "--tensor_parallel all --tensor_parallel_size"
# The ranks and the flags. Each table's first job is the unsharded one.
TEACHER_JOBS = [(1, ""), (4, f"{SPLIT} 4"), (6, f"{SPLIT} 2 --teacher_ranks 4")]
STUDENT_JOBS = [(1, ""), (4, f"{SPLIT} 4")]


def write_teacher(folder: Path) -> None:
    """In a process of its own, since a child's peak memory starts from its parent's."""
    from codistill.checkpoint.huggingface import write_folder
    from codistill.checkpoint.names import to_transformers
    from codistill.models.build import build_model, parameter_count
    from codistill.models.config import parse_config

    config = parse_config(TEACHER | HEADS | {"vocab_size": VOCABULARY}, "the teacher")
    folder.mkdir()
    tensors = to_transformers(build_model(config).state_dict(), config)
    write_folder(folder, tensors, config.to_json())
    print(f"The teacher has {parameter_count(config) / 1e6:,.0f}M parameters.", flush=True)


def prepare(scratch: Path) -> None:
    sizes = f"--vocab_size={VOCABULARY} --max_seq_length=32 --dupe_factor=1 --test_fraction=0"
    text = str(scratch / "text.txt")
    for command in (
        [*COMMAND, "sample-text", text],
        [*COMMAND, "prepare", text, f"--output_dir={scratch}/data", *sizes.split()],
    ):
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    for name, values in STUDENTS.items():
        (scratch / f"{name}.json").write_text(json.dumps(values | HEADS))


def compare(scratch: Path, title: str, jobs: list[tuple[int, str]], *stages: str) -> None:
    """`stages` are further flags for jobs that follow one another in one output folder."""
    print(f"\n{title}\n")
    print("| Flags | Each rank's peak, MiB | Most, as a share | Estimated | Last loss |")
    print("|---" * 5 + "|")
    unsharded: dict[str, int] = {}
    for ranks, layout in jobs:
        with TemporaryDirectory(dir=scratch) as run:
            for number, stage in enumerate(stages):
                flags = f"--input_file={scratch}/data --output_dir={run} {COMMON} {layout} {stage}"
                guesses = estimated(flags.split(), ranks)["memory"]
                peaks = peak_memories(flags.split(), ranks)
                last = json.loads(Path(run, "metrics.0.jsonl").read_text().splitlines()[-1])
                cells = (
                    (f"`{layout}`" if layout else "none") + ", resumed" * bool(number),
                    ", ".join(f"{peak / 2**20:,.0f}" for peak in peaks),
                    f"{max(peaks) / unsharded.setdefault(stage, peaks[0]):.0%}",
                    f"{max(guesses) / 2**20:,.0f}",
                    f"{last['loss']:.6f}",
                )
                print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["teacher", "student"])
    parser.add_argument("--write_teacher", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write_teacher:
        return write_teacher(options.write_teacher)
    with TemporaryDirectory() as folder:
        prepare(scratch := Path(folder))
        if options.only != "student":
            teacher = scratch / "teacher"
            subprocess.run([sys.executable, __file__, f"--write_teacher={teacher}"], check=True)
            flags = f"--config_file={scratch}/small.json --teacher={teacher} --max_steps=2"
            compare(scratch, "A large teacher", TEACHER_JOBS, flags)
        if options.only != "teacher":
            flags = f"--config_file={scratch}/large.json --max_steps=2"
            stages = f"{flags} --steps_this_run=1", flags
            compare(scratch, "A large student, saved after each step", STUDENT_JOBS, *stages)


if __name__ == "__main__":
    main()
