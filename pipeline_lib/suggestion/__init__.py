"""Suggests classes for a collection of unlabelled images."""

DEFAULT_TOP = 50
