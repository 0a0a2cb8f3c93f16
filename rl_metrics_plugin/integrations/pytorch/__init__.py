"""Any PyTorch training loop, watched through its optimizers."""
