"""`make gpu-check`. It needs no network."""
