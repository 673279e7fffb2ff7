"""The trainer: a user of the library, like any other."""
