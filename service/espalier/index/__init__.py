"""The flat trie of a catalog's SIDs, and bitmaps over its item order."""
