"""The two real architectures as PyTorch modules, so that models can come from another exporter than the stand-ins'."""
