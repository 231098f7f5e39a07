"""From files to samples, in a stream."""
