"""Post-training for multimodal models: the library behind the three jobs."""
