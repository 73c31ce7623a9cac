"""A network's forward pass, backward pass and optimizer step: compiled, or on torch."""
