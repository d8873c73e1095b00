"""What is compared with optax. In each row, `o` is gradtx and then optax, with its contrib.

Give a new name a row with arguments away from their defaults. A chain is also given `value=`.
"""

SHAPES = {"w": (6, 4), "v": (3, 7), "k": (2, 3, 5), "b": (5,), "s": ()}
MASK = {"w": True, "v": False, "k": True, "b": False, "s": True}
LABELS = {"w": "a", "v": "b", "k": "b", "b": "a", "s": "c"}

CHAINS = [
    "o.sgd(0.1)",
    "o.sgd(0.1, 0.9)",
    "o.sgd(o.linear_schedule(0.1, 0.01, 30), 0.8, True)",
    "o.adam(0.01)",
    "o.adam(0.01, 0.8, 0.9, 1e-3, 1e-4, nesterov=True)",
    "o.adamw(0.01)",
    "o.adamw(0.01, 0.7, 0.99, weight_decay=0.3, mask=MASK, nesterov=True)",
    "o.lion(0.01)",
    "o.lion(0.01, 0.8, 0.9, weight_decay=0.2, mask=lambda p: MASK)",
    "o.scale_by_lion(mode='smooth', smooth_beta=2.0)",
    "o.scale_by_lion(mode='refined')",
    "o.rmsprop(0.01)",
    "o.rmsprop(0.01, 0.8, 1e-3, 0.5, False, True, 0.7, True, True)",
    "o.rmsprop(0.01, centered=True)",
    "o.rmsprop(0.01, eps_in_sqrt=False, bias_correction=True)",
    "o.adagrad(0.1)",
    "o.adagrad(0.1, 0.0, 1e-3)",
    "o.lamb(0.01)",
    "o.lamb(0.01, 0.8, 0.9, 1e-3, 1e-5, 0.1, MASK)",
    "o.scale_by_trust_ratio(2.0, 0.01, 0.1)",
    "o.adafactor(0.01)",
    "o.adafactor(None, 3, multiply_by_parameter_scale=False, clipping_threshold=None)",
    "o.adafactor(0.1, 3, 0.7, -2, True, 0.5, 0.9, weight_decay_rate=0.01, weight_decay_mask=MASK)",
    "o.muon(0.01)",
    "o.muon(0.01, (2, -1.5, 0.5), 3, 0.9, 1e-4, 0.1, nesterov=False, adaptive=True, adam_b1=0.8)",
    "o.muon(0.01, consistent_rms=0.2, adam_learning_rate=0.1, adam_weight_decay=0.1)",
    "o.chain(o.clip_by_global_norm(7.0), o.clip(0.9), o.scale(-0.1))",
    "o.chain(o.adaptive_grad_clip(0.5), o.identity(), o.scale_by_learning_rate(0.1))",
    "o.chain(o.masked(o.adaptive_grad_clip(0.3, 0.5, -1), {**MASK, 's': False}), o.sgd(0.1))",
    "o.chain(o.ema(0.8), o.trace(0.5), o.scale_by_schedule(o.exponential_decay(-0.1, 9, 0.5)))",
    "o.chain(o.ema(0.8, debias=False), o.add_decayed_weights(0.1), o.scale(-0.1))",
    "o.partition({'a': o.adam(0.1), 'b': o.sgd(0.1, 0.5), 'c': o.set_to_zero()}, LABELS)",
]
SCHEDULES = [
    "o.constant_schedule(0.3)",
    "o.linear_schedule(1.0, 0.1, 20, 5)",
    "o.linear_schedule(1.0, 0.1, 0)",
    "o.exponential_decay(1.0, 7, 0.5)",
    "o.exponential_decay(1.0, 7, 0.5, 4, True, 0.1)",
    "o.exponential_decay(1.0, 7, 2.0, end_value=5.0)",
    "o.cosine_decay_schedule(1.0, 30)",
    "o.cosine_decay_schedule(2.0, 30, 0.1, 1.5)",
    "o.warmup_cosine_decay_schedule(0.0, 1.0, 5, 40)",
    "o.warmup_cosine_decay_schedule(0.1, 1.0, 0, 40, 0.2, 2.0)",
    "o.join_schedules([lambda n: 2.0, o.linear_schedule(1, 0, 9), lambda n: n * 0.5], [3, 20])",
]
