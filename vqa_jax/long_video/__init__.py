"""Long videos: `chunking` divides a video into chunks, and `chunk_merging` joins their answers."""
