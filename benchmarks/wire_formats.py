"""How much a peer's predictions change when it travels in fewer bytes, or computes with them."""

import argparse
import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from codistill.checkpoint.loading import open_model
from codistill.comm import codec
from codistill.comm.payloads import default_tokens
from codistill.data.shards.reader import find_shards
from codistill.eval.held_out import held_out_rows
from codistill.losses import dense
from codistill.models.base import Bert
from codistill.models.batch import Batch
from codistill.models.config import limits_of
from codistill.optim.precision import autocast


@torch.no_grad()
def predict(model: Bert, batches: list[Batch]) -> Tensor:
    return torch.cat([dense(model(batch)["mlm"]) for batch in batches]).float().log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run, or a Hugging Face folder or name")
    parser.add_argument("shards", type=Path, help="with the model's vocabulary")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--computing", action="store_true", help="compare --peer_precision")
    options = parser.parse_args()
    model = open_model(options.model).model()
    shards = find_shards(str(options.shards)).for_evaluation
    held_out = held_out_rows(shards, limits_of(model.config), options.rows, 32)
    batches = [Batch.pack(*rows) for rows in held_out]
    labels, exact = torch.cat([batch.masked_lm_ids for batch in batches]), predict(model, batches)

    print(f"{len(labels):,} masked tokens\n")
    print("| Format | MB | KL from fp32 | Same best guess | Masked-LM loss |\n" + "|---" * 5 + "|")
    peer = copy.deepcopy(model)
    for format in ("fp32", "bf16", "int8"):
        payload = codec.encode(model, format, torch.device("cpu"))
        assert payload is not None
        codec.decode(payload, peer, format)
        with autocast(torch.device("cpu"), format if options.computing else "fp32"):
            theirs = predict(model if options.computing else peer, batches)
        kl = F.kl_div(theirs, exact, log_target=True, reduction="batchmean")
        same = (theirs.argmax(1) == exact.argmax(1)).float().mean()
        loss = F.nll_loss(theirs, labels)
        print(f"| {format} | {payload.nbytes / 1e6:,.1f} | {kl:.1e} | {same:.1%} | {loss:.4f} |")
    k = default_tokens("topk", model.config.vocab_size)
    print(f"\nThe top {k} tokens hold {exact.topk(k).values.exp().sum(1).mean():.1%} of the mass")


if __name__ == "__main__":
    main()
