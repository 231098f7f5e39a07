"""Contrastive training: queries move towards their targets, and away from all others in the step."""
