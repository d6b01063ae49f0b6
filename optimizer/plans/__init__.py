"""Recording the rewrites of a run, and applying them to other weights."""
