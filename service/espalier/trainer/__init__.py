"""Retraining from the event log, and publishing only a model that is no worse."""
