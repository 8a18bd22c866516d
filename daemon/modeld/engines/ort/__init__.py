"""Rewrites that make a graph cheaper for onnxruntime. Each is of a pattern, and changes outputs by rounding only."""
