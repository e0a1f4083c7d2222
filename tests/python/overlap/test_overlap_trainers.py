"""hostadam.overlap(x) in one process, where gradients leave their device."""

import json
import pickle

import pytest
import torch

import front_ends
import hostadam
import late_layers
from help_text import causal_lm, samples_for
from overlapped import Awkward
from twins import snapshot

pytestmark = pytest.mark.frameworks
LIMITS = [0.05, 0.0]


def assert_same_training(ours, plain):
    """The frameworks' own clipping rounds each gradient once more."""
    torch.testing.assert_close(
        snapshot(ours), snapshot(plain), rtol=1e-3, atol=1e-5, check_device=False
    )


def summary(optimizer):
    return optimizer.stats()["host_bytes"]["gradients"]


def train_with_transformers(folder, overlaps, fails_at=None, extras=(), **settings):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Watch(TrainerCallback):
        def on_step_end(self, *_, optimizer, **__):
            self.summary = summary(optimizer)

    def count_a_backward(_):
        backwards.append(None)
        if len(backwards) == fails_at:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    arguments = TrainingArguments(
        folder, max_steps=4, logging_steps=1, per_device_train_batch_size=2,
        gradient_accumulation_steps=2, adam_epsilon=1e-4, save_steps=2, learning_rate=0.003,
        disable_tqdm=True, **settings,
    )  # fmt: skip
    arguments._n_gpu = 1  # Trainer would wrap the model in DataParallel.
    model, watch, backwards = causal_lm(None, torch.float32), Watch(), []
    next(model.parameters()).register_hook(count_a_backward)
    trainer = Trainer(
        model,
        arguments,
        train_dataset=samples_for(None),
        optimizer_cls_and_kwargs=(hostadam.AdamW, dict(extras)),
        callbacks=[watch],
    )
    if overlaps:
        hostadam.overlap(trainer, offload_gradients=True)
    trainer.train()
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    return trainer.optimizer.optimizer, norms, watch.summary


@pytest.mark.parametrize("limit", LIMITS)
def test_transformers(tmp_path, caplog, limit):
    plain, plain_norms, _ = train_with_transformers(tmp_path, False, max_grad_norm=limit)
    ours, norms, seen = train_with_transformers(tmp_path, True, max_grad_norm=limit)
    assert_same_training(ours, plain)
    assert seen == 4 * sum(p.numel() for p in ours.state)
    assert norms == pytest.approx(plain_norms, rel=1e-4)
    assert len(norms) == 4
    assert ours.stats()["overlap"] is None
    assert caplog.text.count("hostadam: overlap is on") == 1


def test_transformers_retries_after_running_out_of_memory_in_a_backward(tmp_path):
    settings = {"fails_at": 4, "max_grad_norm": 0, "auto_find_batch_size": True}
    plain, ours = (train_with_transformers(tmp_path, on, **settings) for on in (False, True))
    assert_same_training(ours[0], plain[0])


def test_a_trl_trainer(tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    front_ends.write_model_and_data(tmp_path)
    pairs = Dataset.from_list(json.loads((tmp_path / "dpo/train.json").read_text()))

    def train(overlaps):
        arguments = trl.DPOConfig(
            tmp_path, max_steps=3, per_device_train_batch_size=1, gradient_accumulation_steps=2,
            optim="hostadam", adam_epsilon=1e-4, learning_rate=0.001, bf16=False,
            model_init_kwargs={"dtype": "float32"}, save_strategy="no", report_to="none",
        )  # fmt: skip
        arguments._n_gpu = 1
        trainer = trl.DPOTrainer(str(tmp_path / "model"), args=arguments, train_dataset=pairs)
        if overlaps:
            hostadam.overlap(trainer, offload_gradients=True)
        kinds = set()
        trainer.create_optimizer().register_step_pre_hook(
            lambda *_: kinds.add(type(trainer.model.lm_head.weight.grad).__name__)
        )
        trainer.train()
        assert kinds == {"OffloadedGradient" if overlaps else "Tensor"}
        return trainer.optimizer.optimizer

    assert_same_training(train(True), train(False))


@pytest.mark.gpu
def test_transformers_with_some_state_on_the_gpu(tmp_path):
    extras = {"gpu_state_bytes": "256KiB", "overlap": True}
    plain, ours = (train_with_transformers(tmp_path, False, extras=e)[0] for e in ({}, extras))
    assert_same_training(ours, plain)
    assert min(ours.stats()["gpu_state_bytes"], ours.updated_elements) > 0


def task_class(**extras):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = Awkward()

        def training_step(self, _, index):
            return None if self.current_epoch == 1 and index > 2 else self.net(index)

        def on_train_batch_end(self, *_):
            self.summary = summary(self.optimizers())

        def configure_optimizers(self):
            return hostadam.AdamW(self.parameters(), lr=0.01, eps=1e-4, **extras)

    return Task


def fit(task, overlaps, **settings):
    import lightning

    trainer = lightning.Trainer(max_epochs=3, devices=1, barebones=True, **settings)
    if overlaps:
        hostadam.overlap(trainer, offload_gradients=True)
        # ddp_spawn pickles the trainer.
        trainer.callbacks = pickle.loads(pickle.dumps(trainer.callbacks))
    trainer.fit(task, torch.utils.data.DataLoader(range(5)))
    assert (task.summary > 0) == overlaps
    return trainer.optimizers[0]


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("limit", LIMITS)
def test_lightning_with_a_changing_accumulation_and_steps_with_no_backward(limit):
    from lightning.pytorch.callbacks import GradientAccumulationScheduler

    def run(overlaps):
        callbacks = [GradientAccumulationScheduler({0: 1, 1: 3, 2: 2})]
        return fit(task_class()(), overlaps, gradient_clip_val=limit, callbacks=callbacks)

    assert_same_training(run(True), run(False))


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_lightning_module_that_clips_in_its_own_way_and_only_later():
    class Task(task_class()):
        def configure_gradient_clipping(self, optimizer, *_, **__):
            if self.global_step in (2, 3):
                self.clip_gradients(optimizer, 0.01, "norm" if self.global_step == 2 else "value")

    assert_same_training(fit(Task(), True), fit(Task(), False))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_lightning_with_some_state_on_the_gpu():
    ours = fit(task_class(gpu_state_bytes="40KiB")(), True, gradient_clip_val=0.05)
    assert_same_training(ours, fit(task_class()(), False, gradient_clip_val=0.05))
    assert min(ours.stats()["gpu_state_bytes"], ours.updated_elements) > 0


@pytest.mark.parametrize("name", ["Accelerator", "Accelerator, prepared", "Fabric"])
def test_accelerator_and_fabric(name):
    from accelerate import Accelerator
    from lightning import Fabric

    def run(overlaps):
        torch.manual_seed(0)
        model, helper = Awkward(), Fabric(devices=1) if name == "Fabric" else Accelerator()
        optimizer = hostadam.AdamW(model.parameters(), lr=0.01, eps=1e-4)
        if overlaps and "prepared" not in name:
            hostadam.overlap(helper, offload_gradients=True)
        model, wrapper = (helper.setup if name == "Fabric" else helper.prepare)(model, optimizer)
        if overlaps and "prepared" in name:
            hostadam.overlap(helper, offload_gradients=True)
        for seed in range(3):
            wrapper.zero_grad()
            helper.backward(model(seed))
            if name == "Fabric":
                helper.clip_gradients(model, wrapper, max_norm=0.05)
            else:
                helper.clip_grad_norm_(model.parameters(), 0.05)
            wrapper.step()
        assert (summary(optimizer) > 0) == overlaps
        return optimizer

    assert_same_training(run(True), run(False))


def fit_with_transformers(layers, optimizer, folder):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(folder, max_steps=3, save_strategy="no", logging_steps=1)
    arguments._n_gpu = 1
    data = [{"inputs": row} for row in torch.randn(24, late_layers.WIDTH)]
    Trainer(layers, arguments, train_dataset=data, optimizers=(optimizer, None)).train()


def fit_with_lightning(layers, optimizer, folder):
    import lightning

    task = lightning.LightningModule()
    task.layers = layers
    task.training_step = lambda batch, *_: layers(batch)
    task.configure_optimizers = lambda: optimizer
    trainer = lightning.Trainer(max_epochs=1, devices=1, gradient_clip_val=1.0, barebones=True)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(3, late_layers.WIDTH)))


@pytest.mark.parametrize("fit_with", [fit_with_transformers, fit_with_lightning])
def test_a_trainers_forward_waits_layer_by_layer(simulator, tmp_path, fit_with):
    layers = late_layers.Layers().cuda()
    watch = late_layers.Watch(layers, simulator)
    fit_with(layers, hostadam.AdamW(layers.parameters(), overlap=True), tmp_path)
    watch.assert_a_forward_ran_beside_the_update()
