"""Showing a run to people: progress, the terminal summary, and the HTML page."""
