"""GPU memory under Trainer, Accelerate and Lightning."""

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from lightning.pytorch import strategies
from torch.distributed.fsdp import fully_shard

import hostadam
from gpu_memory import DDP_BYTES, FSDP_BYTES, SMALL_BUCKETS, Layer, Model, batch, check, loop
from test_hugging_face import forget
from toys import SETTINGS

SAMPLES = [{"inputs": batch("cpu")[0]}] * 4


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    forget()


def skip_fsdp_on_one_rank():
    if dist.get_world_size() == 1:
        pytest.skip("on one rank, the trainers' FSDP checkpoints copy all weights on the GPU")


def fsdp(version, kind):
    skip_fsdp_on_one_rank()
    config = {
        "version": version,
        "state_dict_type": f"{kind}_STATE_DICT",
        "transformer_layer_cls_to_wrap": ["Layer"],
    }
    return {"fsdp": "full_shard auto_wrap", "fsdp_config": config}


@pytest.mark.parametrize(
    "sharding", [None, (1, "FULL"), (1, "SHARDED"), (2, "FULL"), (2, "SHARDED")], ids=str
)
def test_trainer(folder, sharding):
    def job(peaks, resume):
        class Phases(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                peaks.end("train")
                control.should_save = state.global_step == 1

            def on_save(self, *_, **__):
                peaks.end("save")

        forget()
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=2,
            per_device_train_batch_size=1,
            disable_tqdm=True,
            **(fsdp(*sharding) if sharding else {}),
        )
        trainer = transformers.Trainer(
            Model(),
            arguments,
            train_dataset=SAMPLES,
            optimizer_cls_and_kwargs=(hostadam.AdamW, SETTINGS),
            callbacks=[Phases()],
        )
        trainer.train(str(folder / "checkpoint-1") if resume else None)
        peaks.end("leave")
        return trainer.optimizer.optimizer

    check(job, FSDP_BYTES if sharding else DDP_BYTES, sharded=sharding is not None)


@pytest.mark.parametrize("sharding", [None, (1, "FULL"), (2, "SHARDED")], ids=str)
def test_accelerate(folder, sharding):
    accelerators = []

    def start():
        forget()
        plugin = sharding and FullyShardedDataParallelPlugin(
            fsdp_version=sharding[0],
            state_dict_type=f"{sharding[1]}_STATE_DICT",
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["Layer"],
            use_orig_params=True,
        )
        accelerators.append(Accelerator(fsdp_plugin=plugin))
        model = Model()
        return accelerators[-1].prepare(model, hostadam.AdamW(model.parameters(), **SETTINGS))

    def save(*_):
        accelerators[-1].save_state(folder)

    def load(*_):
        accelerators[-1].load_state(folder)

    check(
        loop(start, save, load), FSDP_BYTES if sharding else DDP_BYTES, sharded=sharding is not None
    )


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Model()

    def configure_model(self):
        if self.device_mesh is not None:
            for part in (*self.net.layers, self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, sample):
        return self.net(**sample)["loss"]

    def configure_optimizers(self):
        self.bare_optimizer = hostadam.AdamW(self.parameters(), **SETTINGS)
        return self.bare_optimizer


def fsdp2(**options):
    return strategies.ModelParallelStrategy(dist.get_world_size(), 1, **options)


def zero(stage, **options):
    config = {"zero_optimization": {"stage": stage, **SMALL_BUCKETS, **options}}
    return strategies.DeepSpeedStrategy(config=config)


# Each strategy, and the bytes a parameter that it needs to train.
STRATEGIES = {
    "ddp": (strategies.DDPStrategy, DDP_BYTES),
    "fsdp1-full": (lambda: strategies.FSDPStrategy(auto_wrap_policy={Layer}), FSDP_BYTES),
    "fsdp1-sharded": (
        lambda: strategies.FSDPStrategy(auto_wrap_policy={Layer}, state_dict_type="sharded"),
        FSDP_BYTES,
    ),
    "fsdp2-full": (lambda: fsdp2(save_distributed_checkpoint=False), FSDP_BYTES),
    "fsdp2-sharded": (fsdp2, FSDP_BYTES),
    "zero2": (lambda: zero(2), 16),
    "zero3-offload": (lambda: zero(3, offload_optimizer={"device": "cpu"}), 6),
}


@pytest.mark.parametrize("name", STRATEGIES)
def test_lightning(folder, name):
    strategy, training_bytes = STRATEGIES[name]
    if name.startswith("fsdp1"):
        skip_fsdp_on_one_rank()

    def job(peaks, resume):
        def after_a_step(trainer, *_):
            peaks.end("train")
            if trainer.global_step == 1:
                trainer.save_checkpoint(folder)
                peaks.end("save")

        trainer = lightning.Trainer(
            accelerator="cuda",
            devices=dist.get_world_size(),
            strategy=strategy(),
            precision="bf16-true",
            max_steps=2,
            callbacks=[lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=after_a_step)],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        task = Task()
        trainer.fit(
            task, torch.utils.data.DataLoader(SAMPLES), ckpt_path=folder if resume else None
        )
        peaks.end("leave")
        if name.startswith("zero"):
            trainer.strategy.model.destroy()
        return task.bare_optimizer

    check(job, training_bytes, sharded=name != "ddp")
