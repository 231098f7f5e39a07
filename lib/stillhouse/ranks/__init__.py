"""The processes of one job: starting them, letting them agree, and ending them together."""
