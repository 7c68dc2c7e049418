"""Classes, their hierarchy and groups, and the files that list them."""
