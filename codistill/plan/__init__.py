"""What a job will cost, before it runs: memory, disk, traffic and time."""
