"""`modeld bench`: the real daemon over real sockets, beside its peers."""
