"""Compiled models: how one is built, proven, stored, and checked before it is run."""
