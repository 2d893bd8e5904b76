"""Which tokens to hide, and how."""
