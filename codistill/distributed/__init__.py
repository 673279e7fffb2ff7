"""Teams, collectives, and starting and stopping a job's ranks."""
