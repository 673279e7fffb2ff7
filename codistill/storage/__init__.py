"""Writing, copying and removing files, in folders and at URLs."""
