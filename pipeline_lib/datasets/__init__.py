"""Labelled image sets: one reader per label format, manifests, leakage checks and downloads."""
