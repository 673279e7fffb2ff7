"""The encoders. They know nothing of the cluster."""
