"""Offline distillation from a teacher that sees privileged parts, or that is larger."""
