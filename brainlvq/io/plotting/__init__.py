"""Output pictures."""
