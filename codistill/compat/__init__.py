"""The flags, checkpoints, optimizers and logs of older BERT trainers."""
