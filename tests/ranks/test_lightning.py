"""Lightning's strategies, precisions and command line."""

import functools

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import strategies
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision

import hostadam
import lightning_lora
import toys
from job import MOST_RANKS as RANKS
from toys import DEVICE, PARAMETERS, SETTINGS, assert_near, assert_same

pytestmark = pytest.mark.usefixtures("deepspeed_engines")
QUIET = {
    "accelerator": DEVICE,
    "devices": RANKS,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Bare(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = toys.model()
        self.losses = []

    def training_step(self, _):
        loss = toys.loss_at(self.net, self.global_step, self.net[0].weight.dtype)
        self.losses.append(loss.item())
        return loss

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(3 * RANKS))


class Task(Bare):
    def __init__(self, make_optimizer):
        super().__init__()
        self.make_optimizer = make_optimizer

    def configure_optimizers(self):
        self.bare_optimizer = self.make_optimizer(self.parameters(), **SETTINGS)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.bare_optimizer, 0.8)
        return [self.bare_optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(make_optimizer, setup, steps, resume=None, save=None, overlap=False):
    task = Task(make_optimizer)
    trainer = lightning.Trainer(max_steps=steps, **{"gradient_clip_val": 0.5, **QUIET, **setup()})
    if overlap:
        hostadam.overlap(trainer, offload_gradients=True)
    trainer.fit(task, ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
    return task


def stock_cpu_adam(*args, **kwargs):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(*args, **kwargs)


def scaled():
    return {
        "strategy": "ddp",
        "plugins": MixedPrecision("16-mixed", DEVICE, torch.amp.GradScaler(DEVICE, 64.0)),
    }


def fsdp(kind):
    strategy = strategies.FSDPStrategy(state_dict_type=kind)
    return {"strategy": strategy, "gradient_clip_val": None}


# Trainer arguments, the stock optimizer, the tolerance against it, and whether it shards.
SETUPS = {
    "ddp": (lambda: {"strategy": "ddp"}, torch.optim.AdamW, 1e-5, False),
    "bf16-mixed": (
        lambda: {"strategy": "ddp", "precision": "bf16-mixed"},
        torch.optim.AdamW,
        0.02,
        False,
    ),
    "16-mixed": (scaled, torch.optim.AdamW, 0.005, False),
    "fsdp-full": (functools.partial(fsdp, "full"), torch.optim.AdamW, 1e-5, True),
    "fsdp-sharded": (functools.partial(fsdp, "sharded"), torch.optim.AdamW, 1e-5, True),
    **{
        name: (
            lambda name=name: {"strategy": name, "precision": "bf16-true"},
            stock_cpu_adam if "offload" in name else torch.optim.AdamW,
            0.02,
            True,
        )
        for name in ("deepspeed_stage_2", "deepspeed_stage_2_offload", "deepspeed_stage_3_offload")
    },
}


@pytest.mark.parametrize("name", SETUPS)
def test_follows_stock_and_resumes_to_the_same_bits(folder, name):
    setup, stock_kind, tolerance, shards = SETUPS[name]
    whole, stock = fit(hostadam.AdamW, setup, 6), fit(stock_kind, setup, 6)
    assert_near(whole.losses, stock.losses, tolerance)
    assert_near(toys.moments(whole.bare_optimizer), toys.moments(stock.bare_optimizer), tolerance)
    toys.assert_kernel_ran_on_shards(whole.bare_optimizer, PARAMETERS * (1 if shards else RANKS), 6)

    fit(hostadam.AdamW, setup, 3, save=folder)
    resumed = fit(hostadam.AdamW, setup, 6, resume=folder)
    assert_same(resumed.losses, whole.losses[3:])
    assert_same(toys.moments(resumed.bare_optimizer), toys.moments(whole.bare_optimizer))


@pytest.mark.parametrize("name", ["16-mixed", "fsdp-full", "deepspeed_stage_2"])
def test_the_takeover_continues_a_stock_run(folder, request, name):
    setup, _, tolerance, shards = SETUPS[name]
    stock = fit(torch.optim.AdamW, setup, 6)
    fit(torch.optim.AdamW, setup, 3, save=folder)
    request.addfinalizer(hostadam.disable)
    hostadam.enable(overlap=True)
    ours = fit(torch.optim.AdamW, setup, 6, resume=folder)
    toys.assert_kernel_ran_on_shards(ours.bare_optimizer, PARAMETERS * (1 if shards else RANKS), 3)
    assert_near(ours.losses, stock.losses[3:], tolerance)
    assert_near(toys.moments(ours.bare_optimizer), toys.moments(stock.bare_optimizer), tolerance)


@pytest.mark.parametrize(("kind", "device"), [(hostadam.AdamW, "cpu"), (torch.optim.AdamW, "cuda")])
def test_only_our_state_stays_on_the_host_at_a_resume(kind, device):
    module = toys.model()
    optimizer = kind(module.parameters())
    toys.train(module, optimizer, range(1))
    strategy = strategies.SingleDeviceStrategy(torch.device("cuda", torch.cuda.current_device()))
    strategy.optimizers = [optimizer]
    strategy.load_optimizer_state_dict({"optimizer_states": [optimizer.state_dict()]})
    assert {state["exp_avg"].device.type for state in optimizer.state.values()} == {device}


def test_the_command_line_takes_a_class_path(monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr("sys.argv", ["train.py"])

    def run(class_path, trainer=(), **extras):
        optimizer = {"class_path": class_path, "init_args": {**SETTINGS, **extras}}
        settings = {**QUIET, "strategy": "ddp", "max_steps": 3, **dict(trainer)}
        arguments = {"optimizer": optimizer, "trainer": settings}
        cli = LightningCLI(Bare, args={"fit": arguments}, save_config_callback=None)
        return cli.model.losses, cli.trainer.optimizers[0]

    losses, ours = run("hostadam.AdamW", max_grad_norm=0.5, grad_norm_group="replicated")
    _, reduced = run("hostadam.AdamW", state_dtype="bfloat16")
    assert toys.moments(reduced)[0].dtype == torch.bfloat16
    stock_losses, stock = run("AdamW", {"gradient_clip_val": 0.5})
    assert type(stock) is torch.optim.AdamW
    assert ours.updated_elements == 3 * PARAMETERS
    assert_near(losses, stock_losses)
    assert_near(toys.moments(ours), toys.moments(stock))


def test_our_attributes_work_through_lightnings_wrapper():
    module = toys.model()
    bare = hostadam.AdamW(module.parameters(), grad_norm_group="replicated")
    wrapper = lightning.pytorch.core.optimizer.LightningOptimizer(bare)
    wrapper.max_grad_norm = 0.5
    toys.train(module, bare, range(1))
    assert bare.max_grad_norm == 0.5 < wrapper.grad_norm


def test_the_lora_example(monkeypatch):
    from deepspeed.ops.adam import FusedAdam

    monkeypatch.setattr(lightning, "Trainer", functools.partial(lightning.Trainer, devices=RANKS))

    def run():
        trainer = lightning_lora.main(["--steps", "4"])
        return trainer, trainer.strategy.model.basic_optimizer

    trainer, ours = run()
    monkeypatch.setattr(lightning_lora, "FusedAdam", FusedAdam)
    stock_trainer, stock = run()
    trainable = sum(p.numel() for p in trainer.lightning_module.parameters() if p.requires_grad)
    toys.assert_kernel_ran_on_shards(ours, trainable, 4)
    assert_near([trainer.callback_metrics["loss"]], [stock_trainer.callback_metrics["loss"]], 0.002)
    assert_near(toys.moments(ours), toys.moments(stock), 0.02)
    dist.barrier()


@pytest.mark.parametrize("name", ["ddp", "16-mixed"])
def test_overlap_on_several_ranks(name):
    ours, plain = (fit(hostadam.AdamW, SETUPS[name][0], 5, overlap=on) for on in (True, False))
    assert_same(ours.losses, plain.losses)
    assert_same(toys.moments(ours.bare_optimizer), toys.moments(plain.bare_optimizer))


def test_overlap_refuses_deepspeed():
    with pytest.raises(ValueError, match="DeepSpeed"):
        fit(hostadam.AdamW, SETUPS["deepspeed_stage_2"][0], 1, overlap=True)
