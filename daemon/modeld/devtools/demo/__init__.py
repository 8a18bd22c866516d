"""`modeld demo`: a rendered road, served to the real daemon."""
