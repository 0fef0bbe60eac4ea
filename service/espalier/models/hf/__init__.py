"""Users' own Hugging Face checkpoints, decoded by our search."""
