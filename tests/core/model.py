"""The contract again, as plain float64 arithmetic on one flat vector."""

import torch


class Model:
    """`order` names the stages. "adam" ends in a rate of 0.1 with a weight decay of 0.5."""

    def __init__(self, order, params, every, max_norm, ord):
        self.order, self.params, self.every = order, params, every
        self.max_norm, self.ord = max_norm, ord if "clip" in order else 2
        self.scale = 16.0 if "scale" in order else 1.0
        self.window, self.mu, self.nu = [], 0 * params, 0 * params
        self.count = self.step = self.skipped = self.streak = self.good = 0
        self.norm = None

    def call(self, g, n, flush):
        """`g` is a scaled mean over `n` items. Returns why nothing was applied, or None."""
        scale, verdict, ok, held, fresh = self.scale, None, True, False, True
        for stage in self.order:
            counts = ok and n > 0
            if stage in ("check", "clip") and fresh:
                fresh = False
                if counts:
                    self.norm = torch.linalg.vector_norm(g, self.ord).item() / scale
            if stage == "unscale":
                g, scale = g / scale, 1.0
            elif stage == "check" and n > 0:
                ok = verdict = bool(g.isfinite().all())
            elif (
                stage == "clip"
                and not (norm := torch.linalg.vector_norm(g, self.ord)) <= self.max_norm
            ):
                g = g * (self.max_norm / norm)
            elif stage == "accumulate":
                self.window.append((g, n) if counts else (torch.zeros_like(g), 0))
                if held := not (flush or len(self.window) == self.every):
                    break
                n = sum(weight for _, weight in self.window)
                g = sum(part * weight for part, weight in self.window) / (n or 1)
                self.window, ok, fresh = [], True, True
            elif stage == "adam" and counts:
                self.mu, self.nu = 0.9 * self.mu + 0.1 * g, 0.999 * self.nu + 0.001 * g * g
                self.count += 1
                size = (self.nu / (1 - 0.999**self.count)).sqrt() + 1e-2
                g = -0.1 * (self.mu / (1 - 0.9**self.count) / size + 0.5 * self.params)
        if verdict is not None:
            self._judge(verdict)
        if not held and ok and n > 0:
            self.params, self.step = self.params + g, self.step + 1
            return None
        return "nonfinite" if verdict is False else "accumulating" if held else "empty"

    def _judge(self, finite):
        self.skipped += not finite
        self.streak, self.good = (0, self.good + 1) if finite else (self.streak + 1, 0)
        if "scale" in self.order and (self.good == 2 or not finite):
            self.scale = min(self.scale * 2, 64.0) if finite else max(self.scale / 2, 1.0)
            self.good = 0


def is_valid(order):
    """The order rules of the contract, for chains with each stage at most once."""

    def before(a, b):
        return a in order and b in order and order.index(a) < order.index(b)

    if "scale" in order and (
        not {"unscale", "check"} <= set(order)
        or before("clip", "unscale")
        or before("adam", "unscale")
        or (before("check", "accumulate") and before("accumulate", "unscale"))
    ):
        return False
    return not before("adam", "check") and not before("adam", "reduce")
