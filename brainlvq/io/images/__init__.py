"""Open image files, read their geometry, encode NIfTI, and stack volumes into feature vectors."""
