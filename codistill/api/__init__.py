"""codistill inside other programs: its commands as functions, and transformers' Trainer."""
