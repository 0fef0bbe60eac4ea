"""From events and content to a model, and its evaluation."""
