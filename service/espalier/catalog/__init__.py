"""The item table, changes to it, filters over it, and users' files."""
