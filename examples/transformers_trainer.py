"""Masked-LM training with transformers' Trainer. The three lines marked + make it codistil.

codistill sample-text text.txt
torchrun --standalone --nproc-per-node 2 examples/transformers_trainer.py text.txt runs/trainer
"""

import argparse
from pathlib import Path

import torch
import transformers

import codistill

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("output_dir")
parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()

args = transformers.TrainingArguments(
    options.output_dir,
    max_steps=options.steps,
    learning_rate=2e-3,
    logging_steps=10,
    save_steps=50,
    use_cpu=not torch.accelerator.is_available(),
)
tokenizer = transformers.BertTokenizer.from_pretrained(options.tokenizer)
lines = [line for line in options.text.read_text("utf-8").splitlines() if line.strip()]
rows = tokenizer(lines, truncation=True, max_length=32).input_ids

teams = codistill.split(2)  # +
transformers.set_seed(args.seed + teams.team)  # +
sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
config = transformers.BertConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
model = transformers.BertForMaskedLM(config)
trainer = transformers.Trainer(
    model=model,
    args=args,
    train_dataset=[{"input_ids": row} for row in rows],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer),
)
codistill.attach(trainer, teams, codistill.Codistiller(model, teams, burnin_steps=10))  # +
trainer.train(resume_from_checkpoint=options.resume)
trainer.save_model()
torch.distributed.destroy_process_group()
