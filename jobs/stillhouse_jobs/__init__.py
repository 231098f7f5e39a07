"""The entry points: the three jobs, and the commands around them."""
