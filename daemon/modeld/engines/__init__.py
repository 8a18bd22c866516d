"""Runs a model's warp, history and network. `base` has the protocol, and `registry` lists the engines."""
