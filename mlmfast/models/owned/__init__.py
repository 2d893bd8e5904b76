"""Models that only `Encoder` or a command holds. They take packed batches, and are judged once, as they are loaded."""
