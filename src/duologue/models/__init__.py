"""The models, each defined once, for training, files and streams alike."""
