"""The protocol: chains, their state, and the gradient in flight."""
