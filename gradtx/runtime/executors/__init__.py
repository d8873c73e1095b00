"""What can carry a program out: a replay of kernels, plain torch, or the custom operator."""
