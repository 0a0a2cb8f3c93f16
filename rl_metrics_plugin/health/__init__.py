"""Normalized results in, findings out. It needs neither Ray nor PyTorch."""
