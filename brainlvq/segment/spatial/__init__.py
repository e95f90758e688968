"""Grids, regions and the template, which every stage shares."""
