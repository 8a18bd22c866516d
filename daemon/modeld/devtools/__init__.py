"""What is for developing and trying modeld: the benchmark, the demo, and models with random weights."""
