"""TensorBoard event files. Nothing here imports Ray."""
