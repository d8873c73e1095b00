"""Each per-element optimizer against AdamW, for each byte that it moves."""

import re

import gradtx as gx
from benchmarks import harness, shapes

RATE = 1e-4
_NAMES = "sign_sgd signum lion adagrad rmsprop adam nadamw adabelief adadelta adamaxw radam yogi "
_NAMES += "rprop amsgrad adan optimistic_gradient_descent optimistic_adam_v2"
_CONTRIB = "ademamix adopt schedule_free_sgd schedule_free_adamw"
OPTIMIZERS = {name: getattr(gx, name)(RATE) for name in _NAMES.split()}
OPTIMIZERS |= {name: getattr(gx.contrib, name)(RATE) for name in _CONTRIB.split()}


class Stepper:
    def __init__(self, tx, params, grads):
        self.tx, self.params, self.grads, self.state = tx, params, grads, tx.init(params)
        self.bytes = float(re.search(r"([\d.]+) bytes", str(gx.explain(self.state)))[1])

    def __call__(self):
        _, self.state = self.tx.step(self.grads, self.state, self.params, donate=True)


def main(args):
    params, grads = (shapes.tree(shapes.small(32, (1024, 1000)), args.device) for _ in range(2))
    adamw, rows = Stepper(gx.adamw(RATE), params, grads), []
    for name in (name for name in OPTIMIZERS if args.only in name):
        other = Stepper(OPTIMIZERS[name], params, grads)
        ours, peer = harness.in_turns([lambda o=other: o, lambda: adamw], args.device, args.rounds)
        row = {"row": name, "bytes a parameter": int(other.bytes), "ms": ours, "AdamW ms": peer}
        speed = other.bytes / ours / (adamw.bytes / peer)
        rows.append(harness.show(row | {"speed for each byte": speed}))
    if not args.only:
        harness.save("optimizers", args.device, rows)


if __name__ == "__main__":
    main(harness.options(__doc__))
