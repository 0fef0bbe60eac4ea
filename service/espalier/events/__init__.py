"""What users have done: their stored histories, the event log and trends, with merging and erasure."""
