"""The manager process: it watches the params, and does all that is slow before a model can be loaded."""
