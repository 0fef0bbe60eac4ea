"""What users have done: their stored histories, and the erasure of those."""
