"""Stillhouse beside its peers, and the check of the CUDA path."""
