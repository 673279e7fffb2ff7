"""The model. It knows nothing of the cluster."""
