"""The tissue model."""
