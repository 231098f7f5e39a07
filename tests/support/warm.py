"""Imported by the server that ranks are forked from, so that they share what each would otherwise set up anew."""

import atexit
import gc

from PIL import Image
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

Image.init()
get_checkpoint_conversion_mapping("llama")  # It compiles over a thousand patterns.
gc.freeze()
atexit.register(gc.unfreeze)
