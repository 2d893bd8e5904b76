"""All that makes the engine look like transformers, and that decides when transformers' own code must run."""
