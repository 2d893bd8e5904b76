"""What is behind `Encoder`, `embed`, `predict` and `rerank`. It reports through `logging`."""
