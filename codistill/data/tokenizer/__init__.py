"""Finding, training and checking tokenizers."""
