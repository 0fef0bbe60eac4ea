"""Top-k recommendations by generative retrieval."""
