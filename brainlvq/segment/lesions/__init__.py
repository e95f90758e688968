"""Label 4: plaques and masses, as classes that compete with normal tissue and with their mimics."""
