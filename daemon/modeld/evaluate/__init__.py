"""Two models on the same drives: what differs, where, and which was closer to what the car did."""
