"""On-policy distillation: a teacher with hints scores what the student itself writes."""
