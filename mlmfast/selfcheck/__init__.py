"""`mlmfast check`: each kernel against the reference, on the user's own machine."""
