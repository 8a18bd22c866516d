"""Looking at a daemon from outside: its status, a live view, metrics, and checks of the machine."""
