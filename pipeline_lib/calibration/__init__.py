"""Calibrators, which turn scores into probabilities, and the thresholds that select tags."""
