"""The web app of `wordsight review`."""
