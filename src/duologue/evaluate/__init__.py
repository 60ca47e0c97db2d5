"""Measuring quality (`duologue eval`) and speed (`duologue bench`)."""
