"""Timing on a target: runners, the worker that holds them, statistics and the cache."""
