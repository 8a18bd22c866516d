"""What a model is: its contract, its graph, and stand-ins of the same shape."""
