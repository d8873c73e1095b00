"""The protocol: `GradientTransformation`, and the functions that go with it."""
