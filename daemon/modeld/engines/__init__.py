"""What runs a model: warp, history and network, behind one small protocol."""
