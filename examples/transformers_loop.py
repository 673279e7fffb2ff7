"""An ordinary transformers training loop. The five lines marked + make it codistil.

codistill sample-text text.txt
torchrun --standalone --nproc-per-node 2 examples/transformers_loop.py text.txt
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from transformers import BertConfig, BertForMaskedLM, BertTokenizer, DataCollatorForLanguageModeling

import codistill

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
tokenizer = BertTokenizer.from_pretrained(options.tokenizer)
lines = [line for line in options.text.read_text("utf-8").splitlines() if line.strip()]
rows = tokenizer(lines, truncation=True, max_length=32).input_ids
collate = DataCollatorForLanguageModeling(tokenizer)
sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
network = BertForMaskedLM(BertConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes))
optimizer = torch.optim.AdamW(network.parameters(), lr=2e-3)

teams = codistill.split(2)  # +
model = DDP(network, process_group=teams.dp_group)  # +
co = codistill.Codistiller(model, teams, burnin_steps=options.steps // 2, every=10)  # +

for step in range(1, options.steps + 1):
    batch = collate([{"input_ids": rows[n]} for n in torch.randint(len(rows), (16,)).tolist()])
    outputs = model(**batch)
    loss = outputs.loss + co.loss(outputs, batch, mask=batch["labels"] >= 0)  # +
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    co.step()  # +
    if step % 10 == 0:
        print(f"step {step}: masked-LM loss {outputs.loss:.3f}, with distillation {loss:.3f}")
dist.destroy_process_group()
