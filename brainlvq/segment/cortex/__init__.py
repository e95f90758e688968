"""Cortical parcels and thickness."""
