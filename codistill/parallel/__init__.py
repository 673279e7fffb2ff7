"""Data, sharded and tensor parallelism, applied to a model from outside."""
