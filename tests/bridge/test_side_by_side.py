"""gx.Optimizer and torch.optim, driven through the same random history."""

import copy

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import gradtx as gx
from tests.bridge.twins import PAIRS, assert_same_weights, net, through_a_file, train
from tests.checks import not_in_oldest_torch
from tests.properties import quick

NAMES = [name for name, _ in net().named_parameters()]
some_names = st.sets(st.sampled_from(NAMES))
keys = st.fixed_dictionaries(
    {},
    optional={
        "lr": st.sampled_from([0.0, 0.01, 0.1, 0.3]),
        "betas": st.sampled_from([(0.0, 0.5), (0.8, 0.9), (0.9, 0.999)]),
        "eps": st.sampled_from([1e-8, 1e-2]),
        "weight_decay": st.sampled_from([0.0, 0.1, 0.5]),
        "momentum": st.sampled_from([0.3, 0.9]),  # At 0, torch stops updating its buffer.
        "alpha": st.sampled_from([0.5, 0.99]),
    },
)


class SideBySide(RuleBasedStateMachine):
    """The second optimizer is always torch's, and is never saved or rebuilt."""

    @initialize(
        pair=st.sampled_from(list(PAIRS)),
        order=st.permutations(NAMES),
        sizes=st.lists(st.integers(1, 2), min_size=1, max_size=3),
        frozen=some_names,
        named=st.booleans(),
    )
    def start(self, pair, order, sizes, frozen, named):
        (self.tx, self.theirs), self.named, self.steps = PAIRS[pair], named, 0
        self.keys = set(gx.Optimizer(net(), self.tx).param_groups[0])
        self.keys -= {"eps"} if pair == "Adagrad" else set()
        self.models, self.unused = [net(), net()], list(order)
        self.groups = [[self.unused.pop() for _ in range(size)] for size in sizes]
        self.freeze(frozen)
        self.optimizers = [
            gx.Optimizer(self.params(self.models[0]), self.tx),
            self.theirs(self.params(self.models[1])),
        ]

    def group(self, model, names):
        pairs = [(name, model.get_parameter(name)) for name in names]
        return {"params": pairs if self.named else [p for _, p in pairs]}

    def params(self, model, order=1):
        return [self.group(model, names[::order]) for names in self.groups]

    def honoured(self, values):
        return {key: value for key, value in values.items() if key in self.keys}

    @rule(missing=some_names, times=st.integers(1, 3))
    def step(self, missing, times):
        for model, optimizer in zip(self.models, self.optimizers, strict=True):
            train(model, optimizer, range(self.steps, self.steps + times), missing=missing)
        self.steps += times

    @rule(group=st.integers(0, 5), values=keys)
    def set_keys(self, group, values):
        for optimizer in self.optimizers:
            optimizer.param_groups[group % len(self.groups)].update(self.honoured(values))

    @rule(names=some_names)
    def freeze(self, names):
        for model in self.models:
            for name, p in model.named_parameters():
                p.requires_grad_(name not in names)

    @precondition(lambda self: self.unused)
    @rule(values=keys)
    def add_param_group(self, values):
        self.groups.append([self.unused.pop()])
        for model, optimizer in zip(self.models, self.optimizers, strict=True):
            optimizer.add_param_group(self.group(model, self.groups[-1]) | self.honoured(values))

    @rule(via_torch=st.booleans(), reordered=st.booleans())
    def resume(self, via_torch, reordered):
        source, model = self.optimizers[0], copy.deepcopy(self.models[0])
        if via_torch:
            source = self.theirs(self.params(self.models[0]))
            self.optimizers[0].copy_to(source)
        resumed = gx.Optimizer(self.params(model, -1 if reordered and self.named else 1), self.tx)
        resumed.load_state_dict(through_a_file(source.state_dict()))
        self.models[0], self.optimizers[0] = model, resumed

    @rule()
    def take_torchs_state(self):
        self.optimizers[0].load_state_dict(self.optimizers[1].state_dict())

    @invariant()
    def weights_agree(self):
        assert_same_weights(*self.models)

    def teardown(self):
        if hasattr(self, "optimizers"):  # State that is wrong shows only in a later step.
            self.freeze(())
            self.step((), 2)
            self.weights_agree()


@not_in_oldest_torch("Adagrad's state for an added group")
@pytest.mark.usefixtures("plain_torch")
def test_any_history_gives_torchs_weights():
    run_state_machine_as_test(SideBySide, settings=quick(30, stateful_step_count=15))
