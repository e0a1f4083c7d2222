"""hostadam.overlap(trainer) in one process, where gradients leave their device."""

import pytest
import torch

import hostadam
from help_text import causal_lm, samples_for
from overlapped import Awkward
from twins import snapshot

pytestmark = pytest.mark.frameworks
CASES = [(0.05, False), (0.0, False), (0.0, True)]


def assert_same_training(ours, plain):
    """The frameworks' own clipping rounds each gradient once more."""
    torch.testing.assert_close(snapshot(ours), snapshot(plain), rtol=1e-3, atol=1e-5)
    assert ours.max_grad_norm is None
    assert ours.stats()["overlap"] is None


@pytest.mark.parametrize(("limit", "early"), CASES)
def test_transformers(tmp_path, limit, early):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, optimizer, **__):
            seen.append(
                (optimizer.optimizer.stats()["host_bytes"]["gradients"], has_begun(optimizer))
            )

    def has_begun(optimizer):
        overlap = optimizer.optimizer._runner.executor
        return overlap.stats() is not None and bool(overlap._early_slots())

    def run(overlaps):
        arguments = TrainingArguments(
            tmp_path, max_steps=4, logging_steps=1, per_device_train_batch_size=2,
            gradient_accumulation_steps=2, max_grad_norm=limit, adam_epsilon=1e-4, save_steps=2,
            learning_rate=0.003, disable_tqdm=True,
        )  # fmt: skip
        arguments._n_gpu = 1  # Trainer would wrap the model in DataParallel.
        trainer = Trainer(
            causal_lm(None, torch.float32),
            arguments,
            train_dataset=samples_for(None),
            optimizer_cls_and_kwargs=(hostadam.AdamW, {}),
            callbacks=[Watch()],
        )
        if overlaps:
            hostadam.overlap(trainer, early=early)
        trainer.train()
        return trainer.optimizer.optimizer, [
            e.get("grad_norm", -1) for e in trainer.state.log_history
        ]

    seen = []
    (plain, plain_norms), (ours, norms) = run(False), run(True)
    assert_same_training(ours, plain)
    assert seen[-1] == (4 * sum(p.numel() for p in ours.state), early)
    assert norms == ([-1] * 5 if early else pytest.approx(plain_norms, rel=1e-4))


@pytest.mark.parametrize(("limit", "early"), CASES)
def test_lightning(limit, early):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = Awkward()

        def training_step(self, _, index):
            return self.net(index)

        def on_before_optimizer_step(self, optimizer):
            self.parked_bytes = optimizer.stats()["host_bytes"]["gradients"]

        def configure_optimizers(self):
            return hostadam.AdamW(self.parameters(), lr=0.01, eps=1e-4)

    def run(overlaps):
        trainer = lightning.Trainer(
            max_epochs=2,
            devices=1,
            accumulate_grad_batches=2,
            gradient_clip_val=limit,
            barebones=True,
        )
        if overlaps:
            hostadam.overlap(trainer, early=str(early))  # As a config file gives it.
        trainer.fit(task := Task(), torch.utils.data.DataLoader(range(5)))
        assert (task.parked_bytes > 0) == overlaps
        return trainer.optimizers[0]

    assert_same_training(run(True), run(False))
