"""Shop systems' exports. Each module maps one layout's rows, and `detect` says which a file has."""
