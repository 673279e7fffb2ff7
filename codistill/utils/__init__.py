"""Errors, files, flags and the host machine."""
