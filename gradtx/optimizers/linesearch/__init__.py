"""Line searches: stages that choose the length of a step by evaluating the loss along it."""
