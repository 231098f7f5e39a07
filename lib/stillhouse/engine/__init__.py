"""The one training loop. It knows no objective and no model family."""
