"""Metrics, confidence intervals, plots and the HTML report of an evaluation."""

TAGGER = "tagger"  # the name of the tagger's scores, which are the only ones that are probabilities
