"""Each op in the plainest PyTorch: the definition, and the oracle of the tests and of `mlmfast check`."""
