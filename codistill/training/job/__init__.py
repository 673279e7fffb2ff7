"""The processes of one job: starting them, introducing them, and ending them together."""
