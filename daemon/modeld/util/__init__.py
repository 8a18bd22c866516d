"""General tools that know nothing of driving."""
