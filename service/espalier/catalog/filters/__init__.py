"""The filter language: text is parsed into a tree, and a tree is evaluated on the item table's columns."""
