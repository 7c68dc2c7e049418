"""Interactive review of a tagger's predictions."""
