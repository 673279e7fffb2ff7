"""Averaging the teams' parameters."""
