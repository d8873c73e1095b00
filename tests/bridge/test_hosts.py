"""Real runs under Hugging Face Trainer and Lightning, and a pretrained model."""

import pytest
import torch

import gradtx as gx
from tests.checks import assert_close, assert_same_bits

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
