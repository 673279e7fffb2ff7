"""Meters and timers, and the sinks that take their rows."""
