"""The built-in retriever: its network, its SIDs, its reading of content, and a decoder per device."""
