"""Saving a run, and going on with it. docs/snapshots.md describes the format."""
