"""The trees that are measured."""

import torch


def gpt2():
    """GPT-2's 148 leaves, with 124M elements."""
    shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    layers = {"ln_1": (768,), "attn": (768, 2304), "proj": (768, 768)}
    layers |= {"ln_2": (768,), "up": (768, 3072), "down": (3072, 768)}
    for block in range(12):
        for name, shape in layers.items():
            shapes |= {f"h.{block}.{name}.weight": shape, f"h.{block}.{name}.bias": shape[-1:]}
    return shapes | {"ln_f.weight": (768,), "ln_f.bias": (768,)}


def small(leaves=1000, shape=(8, 768)):
    """Many small leaves, as LoRA has."""
    return {f"layer{i}.lora": shape for i in range(leaves)}


def tree(shapes, device, dtype=torch.float32, scale=0.02):
    return {k: (scale * torch.randn(s, device=device)).to(dtype) for k, s in shapes.items()}
