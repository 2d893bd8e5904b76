"""The kernel interface with its backends, and the native module with its wrappers. Private."""
