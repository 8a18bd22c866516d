"""Sharing tasks out among long-lived workers, on one machine or on a Ray cluster."""
