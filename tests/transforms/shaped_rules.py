"""Rules over rows, columns, leaves and matrices, with a plain float64 loop to check them by."""

import torch

import gradtx as gx
from tests.transforms.catalogue import ROWS, rows


def columns(g, top, *, beta, param, count):
    top = torch.maximum(beta * top, g.abs().amax(0, keepdim=True))
    return (g - g.amin()) / (top + 1) + param.sum(0, keepdim=True) / (100 * count), top


def by_shape(g, total, *, beta, grad):
    total = beta * total + (g * grad).sum()
    size = g.norm(dim=(0, -1), keepdim=True) if g.ndim > 2 else g.norm(1) / len(g)
    return g / (size + total.sqrt()), total


def unfused(g, m, v, *, beta):
    m, v = beta * m + g, beta * v + g.std(-1, correction=0, keepdim=True)
    return m.cumsum(0) / (1 + v), m, v


def whiten(g, m, left, root, *, beta, count):
    m, left = beta * m + g, beta * left + g @ g.T
    if count % 3 == 0:
        values, vectors = torch.linalg.eigh(left)
        root = vectors * (values + 1).rsqrt() @ vectors.T
    return root @ m / m.norm(), m, left, root


def _identity(p):
    return torch.eye(len(p), dtype=p.dtype, device=p.device)


RULES = {
    "rows": (rows, ROWS),
    "columns": (columns, {"top": lambda p: p.new_ones(1, *p.shape[1:])}),
    "by shape": (by_shape, {"total": lambda p: p.square().sum()}),
    "unfused": (unfused, ROWS),
    "matrix": (
        whiten,
        {"m": torch.zeros_like, "left": lambda p: 0 * _identity(p), "root": _identity},
    ),
}
SHAPES = {"long": (301, 2), "wide": (4, 131), "kernel": (5, 4, 2, 3), "a": (7, 5), "b": (7, 5)}
STEPS, SKIPPED = 6, 2


def chain_of(name, *front):
    rule, starts = RULES[name]
    maker, options = (gx.matrixwise, {"layout": "torch"}) if name == "matrix" else (gx.leafwise, {})
    stage = maker(rule, starts, beta=0.9, **options)
    return gx.chain(*front, gx.check_finite(), stage, gx.scale_by_learning_rate(0.1))


def drawn(seed, shapes=SHAPES):
    draw = torch.Generator().manual_seed(seed)
    options = {"generator": draw, "dtype": torch.float64, "device": "cpu"}
    tree = {k: torch.randn(s, **options).to(torch.get_default_device()) for k, s in shapes.items()}
    if seed == SKIPPED:
        next(iter(tree.values())).view(-1)[0] = torch.nan
    return tree


def by_loop(name, shapes=SHAPES):
    (rule, starts), result = RULES[name], {}
    for key, start in drawn(0, shapes).items():
        p = start.flatten(1) if name == "matrix" else start
        moments = [make(p) for make in starts.values()]
        for count, seed in enumerate((x for x in range(1, STEPS + 1) if x != SKIPPED), 1):
            g = drawn(seed, shapes)[key].view_as(p)
            known = {"param": p, "grad": g, "count": count}
            keywords = {k: x for k, x in known.items() if k in rule.__code__.co_varnames}
            update, *moments = rule(g, *moments, beta=0.9, **keywords)
            p = p - 0.1 * update
        result[key] = p.view_as(start)
    return result
