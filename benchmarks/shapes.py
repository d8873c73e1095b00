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


def mlp():
    """Three layers: 6 leaves with 6,337 elements."""
    shapes = {}
    for i, shape in enumerate([(64, 32), (64, 64), (1, 64)]):
        shapes |= {f"{i}.weight": shape, f"{i}.bias": shape[:1]}
    return shapes


def resnet50():
    """ResNet-50's 53 convolutions, with 23M elements."""
    shapes, inputs = [(64, 3, 7, 7)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        shapes.append((4 * width, inputs, 1, 1))  # The shortcut.
        for _ in range(blocks):
            shapes += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width
    return {f"conv{i}.weight": shape for i, shape in enumerate(shapes)}


def tree(shapes, device, dtype=torch.float32, scale=0.02, order=torch.contiguous_format):
    return {
        name: (scale * torch.randn(shape, device=device)).to(dtype, memory_format=order)
        for name, shape in shapes.items()
    }
