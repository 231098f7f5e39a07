"""Methods of training: each one's loss, and what `collect` does for it."""
