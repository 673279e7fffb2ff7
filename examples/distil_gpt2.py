"""Distil GPT-2 into a smaller causal model with the library alone.

    codistill sample-text text.txt
    python examples/distil_gpt2.py text.txt student/

The loss takes each model's last hidden states and its decoder, so neither's logits are ever whole.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import codistill

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--teacher", default="openai-community/gpt2")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch_size", type=int, default=4)
parser.add_argument("--length", type=int, default=64)
options = parser.parse_args()

torch.manual_seed(0)
device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
tokenizer = AutoTokenizer.from_pretrained(options.teacher)
teacher = AutoModelForCausalLM.from_pretrained(options.teacher).to(device).eval()
config = GPT2Config(vocab_size=teacher.config.vocab_size, n_layer=2, n_embd=128, n_head=2)
student = GPT2LMHeadModel(config).to(device)
optimizer = torch.optim.AdamW(student.parameters(), lr=2e-3)

tokens = torch.tensor(tokenizer(options.text.read_text("utf-8"), verbose=False).input_ids)
rows = tokens.unfold(0, options.length, options.length).to(device)
held_out, training = rows[torch.randperm(len(rows))].tensor_split([4 * options.batch_size])


def divergence(batch: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        theirs = teacher.base_model(batch).last_hidden_state
    ours = student.base_model(batch).last_hidden_state
    return codistill.fused_kd_loss(ours, student.lm_head.weight, theirs, teacher.lm_head.weight)


def report(step: int) -> None:
    student.eval()
    with torch.no_grad():
        print(f"step {step}: held-out KL from the teacher {divergence(held_out):.3f}")
    student.train()


report(0)
for _ in range(options.steps):
    divergence(training[torch.randint(len(training), (options.batch_size,))]).backward()
    optimizer.step()
    optimizer.zero_grad()
report(options.steps)
student.save_pretrained(options.output)
tokenizer.save_pretrained(options.output)
