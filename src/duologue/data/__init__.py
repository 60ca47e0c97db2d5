"""Training data: how it is made, stored and mixed."""
