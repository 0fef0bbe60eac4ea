"""The feed of changes to the catalog, in Redis or SQLite, and what its entries mean."""
