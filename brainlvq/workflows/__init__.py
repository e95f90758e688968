"""One study, a pair of visits or a batch, from input files to output directory."""
