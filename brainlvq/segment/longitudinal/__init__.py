"""Compare two visits of one person. `pipeline.compare_visits` lists the stages."""
