"""Building blocks. Tensors are channels-last: B batch, T time, C channels, K codebooks.

Streaming layers take their state and return the next one. State holds only batch-first tensors,
and zeros mean a new conversation. Key/value rings are the exception to "in and out": they are too
large to copy, so attention writes them in place.
"""
