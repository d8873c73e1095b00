"""A state as a flat dict of tensors, and back."""
