"""Reading and writing weights: our own format, and importers for other projects' layouts."""
