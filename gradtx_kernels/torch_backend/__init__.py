"""Plain torch: any device, differentiable, and the oracle for the other back ends."""
