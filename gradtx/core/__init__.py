"""What stages are written in, and the state that they keep."""
