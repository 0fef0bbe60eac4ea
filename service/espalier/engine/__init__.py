"""One consistent state of the catalog, and a batch of requests turned into pages."""
