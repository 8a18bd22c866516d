"""Model catalogs, downloads, and the content-addressed store on disk."""
