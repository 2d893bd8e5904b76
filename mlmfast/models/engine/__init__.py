"""What plans and runs a call, for any family."""
