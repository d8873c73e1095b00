"""A rule that reports with each kind of reduction."""

import torch

import gradtx as gx

NAMES = "size", "total", "largest", "share", "cosine", "spread"


def health(update, *, param, grad):
    cosine = (update * grad).sum() / (update.norm() * grad.norm() + 1e-30)
    share, spread = (param > 0.5).to(param.dtype).mean(), (param / param.norm()).norm(1)
    return update.norm(), param.sum(), param.norm(torch.inf), share, cosine, spread


def watcher():
    return gx.leafwise(health, reports=NAMES)
