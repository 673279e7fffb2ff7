"""Text to shards, and shards to rows. Only `loader` imports torch."""
