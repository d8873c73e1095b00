"""`attach`, in real runs of Hugging Face's Trainer against stock ones."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gradtx as gx
from tests.checks import assert_close, assert_same_bits
from tests.ranks.pool import run

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")  # Trainer's own advice and deprecations.
GUARDS = gx.chain(gx.check_finite(), gx.skip_spikes(warmup=2))


class InOrder(hf.Trainer):
    """So that one process and two see the same batches."""

    faults = ()  # Pairs of a step and a factor for its loss.

    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def compute_loss(self, *args, **keywords):
        factor = dict(self.faults).get(self.state.global_step, 1)
        return super().compute_loss(*args, **keywords) * factor


def trainer_for(folder, tx=None, **options):
    torch.manual_seed(0)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(30, (64, 8))]
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 30, "n_positions": 8}
    sizes |= dict.fromkeys(
        ("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0
    )
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes))
    options = {"max_steps": 6, "save_steps": 3, "use_cpu": True, "report_to": []} | options
    arguments = hf.TrainingArguments(str(folder), disable_tqdm=True, **options)
    own = tx and gx.Optimizer(model, tx)
    return InOrder(model, arguments, train_dataset=data, optimizers=(own, None))


def weights(trainer, resume=None):
    trainer.train(resume_from_checkpoint=resume and str(resume / "checkpoint-3"))
    named = trainer.model.named_parameters()
    return {name: getattr(p, "full_tensor", p.detach)().detach() for name, p in named}


# With a large eps, a gradient that is only rounding noise makes no step.
BRISK = {"learning_rate": 1e-2, "adam_epsilon": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5}
BRISK |= {"warmup_steps": 2, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, BRISK], ids=["defaults", "brisk"])
def test_it_trains_and_resumes_as_stock(options, tmp_path):
    def make(name):
        return trainer_for(tmp_path / name, logging_steps=1, **options)

    expected = weights(stock := make("stock"))
    whole = weights(ours := gx.attach(make("ours"), before=GUARDS))
    assert_close(whole, expected, rtol=1e-4, atol=1e-6 if options else 1e-5)
    for mine, theirs in zip(ours.state.log_history[:6], stock.state.log_history, strict=False):
        assert mine == pytest.approx(theirs | {"skipped": 0}, rel=1e-4)
    assert gx.report(ours.optimizer).step == 6
    assert_same_bits(weights(gx.attach(make("again"), before=GUARDS), tmp_path / "ours"), whole)
    for trainer, saved in (gx.attach(make("a"), before=GUARDS), "stock"), (make("b"), "ours"):
        assert_close(weights(trainer, tmp_path / saved), expected, 1e-4, 1e-6 if options else 1e-5)


@pytest.mark.parametrize("own_chain", [False, True])
def test_a_spike_and_a_nan_are_skipped_and_logged(own_chain, tmp_path):
    trainer = trainer_for(
        tmp_path, gx.chain(GUARDS, gx.adamw(1e-3)) if own_chain else None, logging_steps=1
    )
    trainer.faults = (3, 1e3), (4, torch.nan)
    gx.attach(trainer, before=None if own_chain else GUARDS)
    assert all(p.isfinite().all() for p in weights(trainer).values())
    logs = trainer.state.log_history[:6]
    assert [row["skipped"] for row in logs] == [0, 0, 0, 1, 2, 2] and logs[3]["grad_norm"] > 100
    assert gx.report(trainer.optimizer).offenders[0].path.startswith("transformer.")


def test_loss_scaling(tmp_path):
    def scaled(trainer):
        """As `fp16=True` sets it up on a GPU."""
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        trainer.accelerator.native_amp, trainer.accelerator.state._mixed_precision = True, "fp16"
        trainer.accelerator.prepare_model = lambda model, **_: model  # No autocast.
        trainer.faults = [(2, torch.inf)]
        return trainer

    try:
        expected = weights(scaled(trainer_for(tmp_path, **BRISK)))
        ours = gx.attach(scaled(trainer_for(tmp_path, **BRISK)))
        assert_close(weights(ours), expected, rtol=1e-4, atol=1e-6)
    finally:
        type(ours.accelerator.state)._reset_state()
    assert (gx.report(ours.optimizer).step, ours.accelerator.scaler.get_scale()) == (5, 2**15)


@pytest.mark.sweep
@pytest.mark.parametrize("attached", [False, True])
def test_a_chain_with_its_own_schedule(attached, tmp_path):
    tx = gx.adam(
        gx.join_schedules([gx.linear_schedule(0, 1e-2, 2), gx.linear_schedule(1e-2, 0, 4)], [2]),
        eps=1e-4,
    )
    options = BRISK | {"weight_decay": 0.0}
    ours = trainer_for(tmp_path, tx, **options | {"lr_scheduler_type": "constant"})
    expected = weights(trainer_for(tmp_path, **options))
    assert_close(weights(gx.attach(ours) if attached else ours), expected, rtol=1e-4, atol=1e-6)
    with pytest.raises(RuntimeError, match='lr_scheduler_type="constant"'):
        weights(trainer_for(tmp_path, tx, **options))


@pytest.mark.sweep
def test_a_schedule_free_run_is_saved_at_its_average(tmp_path):
    tx, options = gx.contrib.schedule_free_adamw(1e-2), {"lr_scheduler_type": "constant"}
    plain = trainer_for(tmp_path / "plain", tx, **options)
    expected = gx.contrib.schedule_free_eval_params(plain.optimizer, weights(plain))
    weights(gx.attach(trainer_for(tmp_path, tx, **options)))
    saved = hf.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-6")
    assert_close(gx.params(saved), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.sweep
def test_prodigy_moves_under_trainers_groups(tmp_path):
    trainer = trainer_for(tmp_path, gx.contrib.prodigy(estim_lr0=1e-3))
    before = {name: p.detach().clone() for name, p in trainer.model.named_parameters()}
    assert max((p - before[name]).abs().max() for name, p in weights(trainer).items()) > 1e-3


def test_attaching_twice_is_refused(tmp_path):
    with pytest.raises(ValueError, match="already attached"):
        gx.attach(gx.attach(trainer_for(tmp_path)))


@contextmanager
def as_launched():
    """The environment that `torchrun` gives a rank."""
    from accelerate.state import AcceleratorState

    rank = str(dist.get_rank())
    launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    launched |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1"}
    with mock.patch.dict(os.environ, launched):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def with_fsdp2(trainer):
    """As `fsdp=True` sets it up. accelerate grants that only where there is a GPU."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin

    state, trainer.is_fsdp_enabled = trainer.accelerator.state, True
    state.distributed_type = DistributedType.FSDP
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type="SHARDED_STATE_DICT",
    )
    return trainer


def on_a_rank(folder, shards):
    options = BRISK | {"per_device_train_batch_size": 2, "ddp_backend": "gloo"}

    def trained(name, resume=None):
        with as_launched():
            trainer = (with_fsdp2 if shards else lambda x: x)(trainer_for(folder / name, **options))
            return weights(
                trainer if name == "stock" else gx.attach(trainer, before=GUARDS), resume
            )

    trained("stock")
    whole = trained("ours")
    return tree_to_lists([whole, *(trained("again", folder / x) for x in ("ours", "stock"))])


def tree_to_lists(runs):
    return [{name: x.tolist() for name, x in own.items()} for own in runs]


@pytest.mark.xdist_group("ranks")
@pytest.mark.sweep
@pytest.mark.parametrize("shards", [False, True], ids=["DDP", "FSDP2"])
def test_two_processes_take_the_steps_of_one(shards, tmp_path):
    expected = weights(trainer_for(tmp_path / "alone", **BRISK))
    for runs in run(2, on_a_rank, tmp_path, shards):
        for own in runs:
            assert_close({name: torch.tensor(x) for name, x in own.items()}, expected, 1e-4, 1e-5)


def accelerated(folder, steps, load=False):
    from accelerate import Accelerator

    torch.manual_seed(0)
    host, model, batches = Accelerator(cpu=True), torch.nn.Linear(4, 4), torch.randn(6, 4, 4)
    before = gx.chain(gx.check_finite(), gx.clip_by_global_norm(0.1))
    optimizer = gx.from_torch(torch.optim.AdamW(model.parameters(), 0.1), before=before)
    prepared, optimizer = host.prepare(model, optimizer)
    if load:
        host.load_state(folder)
    for x in batches[steps, host.process_index :: host.num_processes]:
        host.backward((prepared(x) - x).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    if not load:
        host.save_state(folder)
        host.wait_for_everyone()
    return model.weight.tolist()


def resumed_on_a_rank(folder):
    with as_launched():
        accelerated(folder, slice(3))
        return accelerated(folder, slice(3, 6), load=True)


@pytest.mark.xdist_group("ranks")
@pytest.mark.sweep
def test_accelerate_resumes_on_two_processes(tmp_path):
    expected = accelerated(tmp_path / "alone", slice(6))
    assert_close(run(2, resumed_on_a_rank, tmp_path), [expected] * 2, 1e-5, 1e-6)
