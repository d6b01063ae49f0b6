"""Finding rules: enumerate small graphs, match them by fingerprint, generalise, prune and prove."""
