"""Finding rewrites: e-graphs over regions, and the cheapest way through each."""
