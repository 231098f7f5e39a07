"""From samples to hidden states: Sample, Sequence, Pack, Model."""
