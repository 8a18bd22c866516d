"""What `modeld bench --against` times beside modeld."""
