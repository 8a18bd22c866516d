"""The edges: ZeroMQ, VisionIPC, the params store, and messages to and from the core's values."""
