"""Real runs under Hugging Face Trainer, accelerate and Lightning, and a pretrained model."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gradtx as gx
from tests.checks import assert_close, assert_same_bits
from tests.ranks.pool import run

pytestmark = pytest.mark.filterwarnings("ignore")  # The hosts' own advice and deprecations.


def ours(model):
    return gx.Optimizer(
        model, gx.chain(gx.check_finite(), gx.adamw(1e-2, eps=1e-4, weight_decay=0.1))
    )


def theirs(model):
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4, weight_decay=0.1)


def test_trainer(tmp_path):
    hf = pytest.importorskip("transformers")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(30, (32, 8))]

    def train(make, name, resume=None):
        torch.manual_seed(0)
        sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 30, "n_positions": 8}
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        options = {"max_steps": 6, "save_steps": 3, "warmup_steps": 2, "max_grad_norm": 0}
        options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        options |= {"gradient_checkpointing": True, "use_cpu": True, "report_to": []}
        arguments = hf.TrainingArguments(str(tmp_path / name), **options)
        trainer = hf.Trainer(model, arguments, train_dataset=data, optimizers=(make(model), None))
        trainer.train(resume_from_checkpoint=resume)
        return model.state_dict(), trainer.optimizer

    whole, optimizer = train(ours, "whole")
    assert gx.report(optimizer).step == 6
    assert_same_bits(train(ours, "resumed", str(tmp_path / "whole" / "checkpoint-3"))[0], whole)
    assert_close(whole, train(theirs, "torch")[0], rtol=1e-4, atol=1e-6)


def ours_over(params):
    return gx.Optimizer(
        params, gx.chain(gx.check_finite(), gx.adamw(1e-2, eps=1e-4, weight_decay=0.1))
    )


def theirs_over(params):
    return torch.optim.AdamW(params, 1e-2, eps=1e-4, weight_decay=0.1)


@pytest.mark.sweep
@pytest.mark.parametrize("grouped", [False, True])
def test_trainer_with_lora_resumes_what_torch_saved(grouped, tmp_path):
    hf, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(30, (32, 8))]

    def train(make, name, resume=None):
        torch.manual_seed(0)
        sizes = {"n_layer": 1, "n_head": 2, "n_embd": 8, "vocab_size": 30, "n_positions": 8}
        base = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        lora = peft.LoraConfig(r=2, lora_alpha=64, fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = peft.get_peft_model(base, lora)
        optimizer = make and make(model)
        options = {"max_steps": 6, "save_steps": 3, "warmup_steps": 2, "use_cpu": True}
        options |= {"learning_rate": 1e-2, "adam_epsilon": 1e-4, "weight_decay": 0.1}
        options |= {"per_device_train_batch_size": 2, "report_to": []}
        arguments = hf.TrainingArguments(str(tmp_path / name), **options)
        trainer = hf.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
        trainer.train(resume_from_checkpoint=resume and str(tmp_path / resume / "checkpoint-3"))
        return gx.params(model), trainer.optimizer

    def in_trainers_groups(model):
        """Its own AdamW has a second group for what does not decay, which LoRA leaves empty."""
        trained = [p for p in model.parameters() if p.requires_grad]
        return ours_over([{"params": trained}, {"params": [], "weight_decay": 0.0}])

    expected = train(None if grouped else theirs, "torch")[0]
    assert all(p.abs().max() > 1e-3 for p in expected.values())
    for name, resume in ("whole", None), ("switched", "torch"), ("resumed", "whole"):
        params, optimizer = train(in_trainers_groups if grouped else ours, name, resume)
        assert gx.report(optimizer).step == 6
        assert_close(params, expected, rtol=1e-4, atol=1e-6)


def test_accelerate(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    batches = torch.randn(12, 4, 4)

    def train(make, calls, load=None, save=None):
        torch.manual_seed(0)
        host = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
        optimizer = make(model)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)
        model, optimizer, scheduler = host.prepare(model, optimizer, scheduler)
        if load:
            host.load_state(tmp_path / load)
        for x in batches[calls]:
            with host.accumulate(model):
                host.backward((model(x) - x[:, :1]).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if save:
            host.save_state(tmp_path / save)
        return model.state_dict(), optimizer

    whole, optimizer = train(ours, slice(12))
    assert gx.report(optimizer).step == 6
    assert_close(whole, train(theirs, slice(12))[0], rtol=1e-5, atol=1e-6)
    train(ours, slice(6), save="ours")
    assert_same_bits(train(ours, slice(6, 12), load="ours")[0], whole)
    train(theirs, slice(6), save="torch")
    assert_close(train(ours, slice(6, 12), load="torch")[0], whole, rtol=1e-5, atol=1e-6)


def finetune_on_a_rank(folder):
    import lightning
    from lightning.pytorch import callbacks
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    data = torch.randn(16, 4)

    class Pool(LightningEnvironment):
        """The processes are there already, and so is their group."""

        creates_processes_externally, main_address, main_port = True, "127.0.0.1", 0

        def local_rank(self):
            return dist.get_rank()

    class Task(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            torch.manual_seed(0)
            self.make = make
            self.backbone, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)

        def training_step(self, x):
            return (self.head(self.backbone(x).tanh()) - x[:, :1]).square().mean()

        def configure_optimizers(self):
            optimizer = self.make(p for p in self.parameters() if p.requires_grad)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    class Record(lightning.pytorch.loggers.logger.DummyLogger):
        def __init__(self):
            super().__init__()
            self.rows = []

        def log_metrics(self, metrics, step=None):
            self.rows.append(list(metrics.values()))

    def train(make, epochs, resume=None):
        task, logger = Task(make), Record()
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            devices=2,
            strategy=DDPStrategy(cluster_environment=Pool(), process_group_backend="gloo"),
            callbacks=[
                callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1),
                callbacks.LearningRateMonitor("epoch", log_momentum=True, log_weight_decay=True),
            ],
            logger=logger,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=folder,
        )
        loader = torch.utils.data.DataLoader(data, batch_size=4)
        trainer.fit(task, loader, ckpt_path=resume and folder / resume)
        return task.state_dict(), logger.rows, trainer

    with mock.patch.dict(os.environ):  # Lightning writes to it.
        expected, logged, _ = train(theirs_over, 4)
        whole, rows, trainer = train(ours_over, 4)
        assert gx.report(trainer.optimizers[0]).step == 8
        assert_close(whole, expected, rtol=1e-5, atol=1e-6)
        assert rows == logged and (dist.get_rank() or rows[-1].count(0.1) == 2)
        for saver in ours_over, theirs_over:
            train(saver, 2)[2].save_checkpoint(folder / f"{saver.__name__}.ckpt")
        expected = train(theirs_over, 4, "theirs_over.ckpt")[0]
        for name in "ours_over.ckpt", "theirs_over.ckpt":
            assert_close(train(ours_over, 4, name)[0], expected, rtol=1e-5, atol=1e-6)


@pytest.mark.xdist_group("ranks")
@pytest.mark.sweep
def test_lightning_finetunes_on_two_processes(tmp_path):
    pytest.importorskip("lightning")
    run(2, finetune_on_a_rank, tmp_path)


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")
    data = torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4)

    class Task(lightning.LightningModule):
        def __init__(self, make):
            super().__init__()
            torch.manual_seed(0)
            self.make = make
            self.net = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))

        def training_step(self, x):
            return (self.net(x) - x[:, :1]).square().mean()

        def configure_optimizers(self):
            optimizer = self.make(self)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def train(make, epochs, resume=None):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        options = {"accelerator": "cpu", "accumulate_grad_batches": 2, "default_root_dir": tmp_path}
        task, trainer = Task(make), lightning.Trainer(max_epochs=epochs, **quiet, **options)
        trainer.fit(task, data, ckpt_path=resume)
        return task.state_dict(), trainer

    train(ours, 2)[1].save_checkpoint(tmp_path / "half.ckpt")
    whole, trainer = train(ours, 4)
    assert gx.report(trainer.optimizers[0]).step == 8
    assert_same_bits(train(ours, 4, tmp_path / "half.ckpt")[0], whole)
    assert_close(whole, train(theirs, 4)[0], rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_distilgpt2_gives_the_losses_of_one_big_batch():
    from examples import finetune

    steps = finetune.batches(4)
    model = finetune.pretrained()
    optimizer, expected = (
        torch.optim.AdamW(model.parameters(), finetune.RATE, weight_decay=1e-4),
        [],
    )
    for texts in steps:
        optimizer.zero_grad()
        loss = model(**finetune.encode(texts)[0]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        expected.append(loss.item())
    for loop in (finetune.functional, finetune.with_optimizer):
        losses = list(loop(finetune.pretrained(), steps))
        print(loop.__name__, losses, expected)
        assert losses == pytest.approx(expected, rel=1e-4)
