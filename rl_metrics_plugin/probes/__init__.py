"""Watches one update: gradients, rules and dumps. It knows PyTorch, and no trainer."""
