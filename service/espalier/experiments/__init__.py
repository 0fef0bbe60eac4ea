"""Experiments and reports: who gets which arm, what a page is credited with, and what that shows."""
