"""Compiles, tunes and validates a model for tinygrad, and caches the result."""
