"""Many studies: tasks, workers and tables."""
