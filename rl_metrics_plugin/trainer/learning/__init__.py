"""The update: targets, losses and optimizers, on one tower or on several."""
