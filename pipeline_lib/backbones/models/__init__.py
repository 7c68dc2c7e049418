"""Inference code for the image and text towers of CLIP and SigLIP."""
