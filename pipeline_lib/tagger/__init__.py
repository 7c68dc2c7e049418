"""The tagger: the model, its builder, fine-tuning, serialization and ONNX export."""
