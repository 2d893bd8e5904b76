"""The ops of which layers are made. Each has one forward and one backward pass, which serve every backend."""
