"""Proving rules with Z3. Only `solver` imports it, and only worker processes import `solver`."""
