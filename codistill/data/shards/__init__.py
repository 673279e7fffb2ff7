"""The formats of shards, and reading them from a disk or a store."""
