"""`modeld bench`: the real daemon over real sockets, beside the loop that forks use."""
