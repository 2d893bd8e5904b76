"""From texts to a model's inputs: tokens, words, tags and packed batches."""
