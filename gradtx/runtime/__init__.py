"""Running a step. Every `request` goes through one prepared `call` to one of the `executors`."""
