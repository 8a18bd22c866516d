"""Catalogs of models, and the content-addressed store that they are fetched into."""
