"""A family of two sizes, beside the other ways of getting its small model.

    python benchmarks/family.py SHARDS WORK LARGE SMALL [flags of train]

The large model sees 20 tokens for each of its parameters. `longer` gives the small model all the
family's matrix products, and in `mutual` the large model learns from the small one too. With
--tasks, the small models are scored on the quick suite.
The same command again goes on where it stopped.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

from codistill import cli
from codistill.cli.train import parse_train_config
from codistill.metrics.jsonl import metrics_path, rows_until
from codistill.models.build import parameter_count
from codistill.plan.sample import DataSample
from codistill.spec.run import build_run_spec

TOKENS_PER_PARAMETER = 20
WAYS = ("family", "alone", "afterwards", "longer", "large", "mutual")


def final_loss(run: Path, team: int = 0) -> float:
    rows = rows_until(metrics_path(run, team), 1 << 62)
    return [row["eval_mlm_loss"] for row in rows if "eval_mlm_loss" in row][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("shards", "work", "large", "small"):
        parser.add_argument(name)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--tasks", type=Path)
    args, flags = parser.parse_known_args()
    flags = [f"--input_file={args.shards}", "--eval_steps=0", *flags]
    both = ["--config_file", args.large, args.small]
    config = parse_train_config([*flags, *both, f"--output_dir={args.work}/none"])
    spec = build_run_spec(config, config.parallel.num_ranks or 1, torch.device("cpu"))
    large, small = spec.models.configs
    tokens, sample = TOKENS_PER_PARAMETER * parameter_count(large), DataSample.read(spec)
    share = sample.flops(small) / sample.flops(large)
    print(f"{tokens:,} tokens, on which the small model costs {share:.2f} of the large one")
    for seed in args.seeds:
        runs = {way: Path(args.work, f"{way}-{seed}") for way in WAYS}
        alone = [f"--config_file={args.small}"]
        teacher = [f"--teacher={runs['family']}"]  # Its best team is the large one.
        plans = {
            "family": (both, tokens),
            "alone": (alone, tokens),
            "afterwards": (alone + teacher, tokens),
            "longer": (alone, round(tokens * (1 + share) / share)),
            "large": ([f"--config_file={args.large}"], tokens),
            "mutual": ([*both, "--online_distillation=logit", "--num_ranks=2"], tokens),
        }
        for way in args.ways:
            own, length = plans[way]
            own = [*own, f"--max_tokens={length}", f"--seed={seed}", f"--output_dir={runs[way]}"]
            command = [sys.executable, "-m", "codistill", "train", *flags, *own]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            teams = 2 if way in ("family", "mutual") else 1
            losses = (final_loss(runs[way], team) for team in range(teams))
            print(f"seed {seed}, {way}:", *(f"{loss:.4f}" for loss in losses), flush=True)
            if args.tasks and way not in ("large", "mutual"):
                own = [f"--team={teams - 1}", f"--seeds={seed}", f"--output_dir={runs[way]}-scores"]
                cli.main(["score", str(runs[way]), f"--tasks={args.tasks}", "--quick", *own])


if __name__ == "__main__":
    main()
