"""The scoring methods, one module each, and the registry that finds them by name."""
