"""Robot data: LeRobot's layout, and the normalisers and tokenisers that are fitted to it."""
