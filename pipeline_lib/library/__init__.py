"""Image collections: cached encoding, the index, prediction and search."""
