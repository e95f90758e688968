"""The pipeline, one file per stage, and batch."""
