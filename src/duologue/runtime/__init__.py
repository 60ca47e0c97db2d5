"""Running models on live streams: sessions, sampling, the engine and the agents."""
