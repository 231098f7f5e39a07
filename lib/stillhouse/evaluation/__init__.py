"""Answers on held-out rows, their scores, the gate and the report."""
