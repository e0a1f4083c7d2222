"""GPU memory under DeepSpeed."""

import deepspeed
import pytest

import hostadam
from engines import make_universal
from gpu_memory import SMALL_BUCKETS, Model, batch, check, state_of
from toys import SETTINGS, assert_same


def start(stage, offload, universal=False, **settings):
    """`offload` is None or `offload_optimizer.ratio`."""
    zero = {"stage": stage, **SMALL_BUCKETS}
    if offload is not None:
        zero["offload_optimizer"] = {"device": "cpu", "ratio": offload}
        hostadam.deepspeed.enable()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": zero,
        "optimizer": {"type": "AdamW" if offload else "HostAdamW", "params": SETTINGS | settings},
        "checkpoint": {"load_universal": universal},
    }
    model = Model()
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def step(engine):
    engine.backward(engine(batch())["loss"])
    engine.step()


# The bytes a parameter that each stage needs to train, with and without offload. Below stage 3
# both ranks hold all weights, and without offload the fp32 masters are on the GPU.
TRAINING_BYTES = {1: (9, 16), 2: (5, 16), 3: (5.5, 11)}


@pytest.mark.parametrize(
    ("stage", "tag"),
    [(1, "plain"), (2, "plain"), (3, "plain"), (2, "universal"), (3, "universal")],
)
@pytest.mark.parametrize("offload", [1.0, None])
def test_zero(folder, stage, offload, tag):
    def job(peaks, resume):
        engine = start(stage, offload, universal=resume and tag == "universal")
        # Building an engine can take more than a step does, which would hide as much state.
        peaks.start_a_phase()
        if resume:
            if tag == "universal":
                make_universal(folder)
            engine.load_checkpoint(folder, tag)
        else:
            step(engine)
            peaks.end("train")
            engine.save_checkpoint(folder, "plain")
            peaks.end("save")
        step(engine)
        peaks.end("train")
        engine.destroy()
        return engine.basic_optimizer

    check(job, TRAINING_BYTES[stage][offload is None])


@pytest.mark.parametrize(
    ("tag", "state_dtype"), [("plain", "float32"), ("plain", "bfloat16"), ("universal", "float32")]
)
def test_the_gpus_share_of_a_partial_offload_resumes_there(folder, tag, state_dtype):
    def finish(engine):
        step(engine)
        on_the_gpu = engine.optimizer.backup_optimizer
        engine.destroy()
        assert {state["exp_avg"].device.type for state in on_the_gpu.state.values()} == {"cuda"}
        return [*state_of(on_the_gpu), *state_of(engine.basic_optimizer)]

    engine = start(3, 0.5, state_dtype=state_dtype)
    step(engine)
    engine.save_checkpoint(folder, "plain")
    expected = finish(engine)
    if tag == "universal":
        make_universal(folder)
    engine = start(3, 0.5, tag == "universal", state_dtype=state_dtype)
    engine.load_checkpoint(folder, tag)
    assert_same(finish(engine), expected)
