"""The store of users' answers, which `tag`, a review and the pipeline share."""
