"""One file for each transform or small family."""
