"""XMP sidecars, and the ownership of the keywords in them."""
