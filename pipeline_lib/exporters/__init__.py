"""The output formats of tags: tables, directories, Label Studio tasks and heat maps."""
