"""The review page: its data, its Methods text and its assets."""
