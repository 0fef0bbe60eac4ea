"""Model folders, and the retrievers that they hold."""
