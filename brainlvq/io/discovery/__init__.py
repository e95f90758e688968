"""Finding studies and their scans in directories and manifests."""
