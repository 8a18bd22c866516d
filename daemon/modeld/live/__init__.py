"""The daemon: a loop that owns the sockets, and a worker that owns the model."""
