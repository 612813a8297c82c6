"""Keeping rows of earlier domains."""
