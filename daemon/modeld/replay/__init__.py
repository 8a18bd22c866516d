"""Recordings and videos as streams of frames and inputs, and what is done with them."""
