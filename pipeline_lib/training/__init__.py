"""What the methods share: caption corpora, class and reference embeddings, prompts, losses and the loop."""
