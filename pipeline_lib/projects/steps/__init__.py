"""One module per script in stages/. They are separate because a stage reruns when code it imports changes."""
