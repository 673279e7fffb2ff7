"""What a job will cost, as `--dry_run` estimates it: memory, disk, bytes and time."""
