"""Codecs and transports for what passes between teams."""
