"""Training captions: generation, plausibility filtering, noun labelling and templates."""
