"""Plans a packed batch and computes a model on it. It knows nothing of transformers' arguments and outputs."""
