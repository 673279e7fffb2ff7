"""From a config to all that a job will use, checked before its first step."""
