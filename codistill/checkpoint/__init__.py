"""Saving and resuming runs, and loading and exporting models."""
