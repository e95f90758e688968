"""From loaded scans to aligned, cropped and corrected images."""
