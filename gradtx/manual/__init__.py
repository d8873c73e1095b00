"""What the package tells a user who asks: about arguments, and about names that it lacks."""
