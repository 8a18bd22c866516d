from modeld.service.manager.process import main

__all__ = ["main"]
