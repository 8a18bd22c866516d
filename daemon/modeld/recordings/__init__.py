"""Routes, data sets, videos and logs, read as frames with the messages that came before each."""
