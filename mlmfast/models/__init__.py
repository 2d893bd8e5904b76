"""The packed encoder, over the parameters and module tree of a transformers model."""
