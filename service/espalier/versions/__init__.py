"""The store of versions, the builder that makes them, and the workers that follow both it and the feed."""
