"""Task files, task heads, and training on them."""
