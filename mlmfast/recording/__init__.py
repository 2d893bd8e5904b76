"""Stand-ins for sizes and tensors. Given these, a launcher does not run its kernel, but notes it in a trace."""
