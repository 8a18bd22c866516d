"""Reads routes, data sets, videos, logs and fault recordings. Start at `reader.read_frames`."""
