"""The feed of changes, the versions built from it, and the workers that follow both."""
