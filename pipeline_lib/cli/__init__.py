"""The `wordsight` command: one module per subcommand, with lazy imports so that `--help` is fast."""
