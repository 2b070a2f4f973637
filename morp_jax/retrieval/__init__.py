"""A linear retriever that estimates whether a video or a chunk contains a queried event."""
