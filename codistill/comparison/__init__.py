"""One recipe trained by several methods, over several seeds."""
