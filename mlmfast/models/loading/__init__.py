"""How a model comes to be ours: `optimize`, the Auto classes, and checkpoints for the commands."""
