"""The ways in from modules, autograd and `torch.optim` loops."""
