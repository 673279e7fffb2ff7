"""Cutting a student out of its teacher: fewer layers, and then fewer heads and channels."""
