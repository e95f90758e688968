"""Measurements of a segmentation."""
