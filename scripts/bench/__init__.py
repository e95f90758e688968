"""Simulate MRI studies with exact ground truth from whole-head label maps."""
