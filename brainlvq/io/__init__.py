"""Files in and out: volumes, feature stacking, study discovery, label maps, overlays, tables and reports."""
