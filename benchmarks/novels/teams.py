"""Teams over a slow link, beside all-reduce on the same total batch and on twice that batch.

    python teams.py SHARDS TABLE --config_file 2x64.json --max_steps 3000

SHARDS is from `splits.py`. Further flags go to `codistill train`, and each run adds a row to TABLE.
"""

import argparse
from pathlib import Path

from trials import run_pending


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for name in ("shards", "table"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--total_batch", type=int, default=32)
    parser.add_argument("--teams", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    args, flags = parser.parse_known_args()
    data = f"--input_file={args.shards / 'plentiful'} --eval_dir={args.shards / 'test'}"
    ways = [f"--train_batch_size={args.total_batch}"]
    for teams in args.teams:
        own = f"--num_teams={teams} --train_batch_size={args.total_batch // teams}"
        ways.append(f"--recipe=slow-link --diloco_steps=35 {own}")
    ways.append(f"--train_batch_size={2 * args.total_batch}")
    common = " ".join([data, "--eval_steps=0", *flags])
    lines = [f"{common} {way} --seed={seed}" for seed in args.seeds for way in ways]
    run_pending(lambda: lines, args.table)


if __name__ == "__main__":
    main()
