"""I/O with the rest of the stack: ZeroMQ, msgq, VisionIPC, params, remote video, and the messages in and out."""
