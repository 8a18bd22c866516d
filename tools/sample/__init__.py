"""Trains `sample`, the teaching model. Not shipped; needs PyTorch. Run `python -m tools.sample --help`."""
