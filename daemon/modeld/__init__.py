"""The modeld daemon.

Its public interface is the `modeld` command, its settings, its messages, `modeld.warps` and the `modeld_msgs` package.
Every other module below this one is private, and may change in any release.
"""
