"""From users' files to packed batches."""
