"""Calculate, from the sizes of what each method sends, the table in docs/benchmarks.md."""

from itertools import product
from pathlib import Path

from codistill.comm.codec import encoded_size
from codistill.comm.payloads import default_tokens, row_bytes
from codistill.models.build import build_meta_model
from codistill.models.config import read_config
from codistill.options.presets import find_preset

VOCABULARY, BATCH, MASKED, PERIOD = 30522, 64, 19, 50
SEQUENCES_A_SECOND = {"base": 1800, "large": 580}
GPUS = (8, 64, 1024)


def speeds(name: str, gigabits: int) -> dict[str, float]:
    """Steps a second, as a share of one team's with no link."""
    model = build_meta_model(read_config(find_preset(Path(name), ".json", "model"), VOCABULARY))
    rate = gigabits * 1e9 / 8 * BATCH / SEQUENCES_A_SECOND[name]  # Bytes in one step's compute.
    fp32, bf16 = encoded_size(model, "fp32") / rate, encoded_size(model, "bf16") / rate
    with_peer = 4 / 3
    steps = {
        "all-reduce": max(1, fp32),
        "DiLoCo": 1 + fp32 / PERIOD,
        "overlap": with_peer + max(0, bf16 - with_peer * PERIOD / 2) / PERIOD,
    }
    top = row_bytes("topk", default_tokens("topk", VOCABULARY), VOCABULARY)
    for payload, size, gpus in [("dense", 2 * VOCABULARY, 8), *(("topk", top, n) for n in GPUS)]:
        steps[f"{payload}, {gpus:,} GPUs"] = max(1, gpus / 2 * BATCH * MASKED * size / rate)
    return {method: 1 / time for method, time in steps.items()}


def main() -> None:
    table = {case: speeds(*case) for case in product(SEQUENCES_A_SECOND, (1, 10, 100))}
    methods = list(next(iter(table.values())))
    print("| Model | Gbit/s |", " | ".join(methods), "|\n" + "|---" * (len(methods) + 2) + "|")
    for (name, gigabits), row in table.items():
        print(f"| {name} | {gigabits} |", " | ".join(f"{row[m]:.0%}" for m in methods), "|")


if __name__ == "__main__":
    main()
