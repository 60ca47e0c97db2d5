"""Written text to phrases and phonemes."""
