"""The training loop, and the builders that wire the parts together."""
