"""Language model clients (local and OpenAI-compatible) and their response cache."""
