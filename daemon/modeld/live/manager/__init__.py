"""The model manager: a process that does all that is slow, and offers the loop a model once it is ready.

`manager.py` follows a request from the params to its outcome. `protocol.py` has the messages to and from the loop.
"""
