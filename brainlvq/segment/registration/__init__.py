"""Registration between scans, and to the atlas."""
