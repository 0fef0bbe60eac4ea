"""Load tests that check their answers. docs/operations.md says how to run them."""
