"""Comparing methods over several seeds, and drawing the results."""
