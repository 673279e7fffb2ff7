"""What happens around the training: starting ranks, the output folder, and the final model."""
