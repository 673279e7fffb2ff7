"""The held-out loss before and after `codistill train --text`, as transformers measures it."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM

from codistill.data.rows import Rows
from codistill.data.shards.hdf5 import Limits
from codistill.data.shards.reader import find_shards, shards_vocabulary
from codistill.eval.held_out import held_out_rows
from codistill.storage.files import read_json


@torch.no_grad()
def mean_loss(name: str, batches: list[Rows]) -> float:
    model, total, count = AutoModelForMaskedLM.from_pretrained(name).eval(), 0.0, 0
    for rows in batches:
        ids, labels = torch.tensor(rows.input_ids).long(), torch.tensor(rows.labels).long()
        real = torch.arange(ids.shape[1]) < torch.tensor(rows.lengths)[:, None]
        ids, masked = ids.where(real, model.config.pad_token_id), int((labels >= 0).sum())
        loss = model(ids, attention_mask=real, labels=labels.where(labels >= 0, -100)).loss
        total, count = total + loss.item() * masked, count + masked
    return total / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    options, shards = read_json(run / "run.json")["options"], str(run / "shards")
    limits = Limits(1 << 31, 512, None, shards_vocabulary(shards))
    how = options["num_eval_examples"], 4, options["max_seq_length"]
    batches = list(held_out_rows(find_shards(shards).test, limits, *how))
    for name in (options["init_checkpoint"], str(run / "model")):
        print(f"{name}: {mean_loss(name, batches):.3f}", flush=True)


if __name__ == "__main__":
    main()
