"""The built-in diagnostic that measures gradient norms, clipping and each layer."""
