"""The contenders of whole_job.py, and what each one changes in the job."""

from collections.abc import Callable
from typing import Any, NamedTuple

LEARNING_RATE = 2e-5
# The model has the layers of Llama 3 8B, and a vocabulary in proportion to their number.
ALL_LAYERS, VOCABULARY = 32, 128256
WIDTH, MLP_WIDTH, HEADS, KEY_HEADS = 4096, 14336, 32, 8
PARAMETERS_A_LAYER = 251_000_000
README_FLAGS = "--state-dtype int8"

# These are further arguments of TrainingArguments, or "optimizer" for the Trainer itself.
Arguments = dict[str, Any]


class Contender(NamedTuple):
    title: str
    # These are about the bytes that a parameter takes, by which the model's depth is chosen.
    gpu_bytes: float
    host_bytes: float
    # It is given the model.
    arguments: Callable[[Any], Arguments] = lambda _: {}
    # These are the flags of `hostadam run`, if the job runs under that.
    flags: str | None = None
    is_distributed: bool = False
    needs_hardware: bool = False

    @property
    def can_fold(self) -> bool:
        """Whether all of its host memory is hostadam's. See folding.py."""
        return self.flags is not None and not self.is_distributed


def _zero(stage: int, **more: Any) -> Callable[[Any], Arguments]:
    def arguments(model: Any) -> Arguments:
        offload = {"device": "cpu", "pin_memory": True}
        zero = {"stage": stage, "offload_optimizer": offload, "overlap_comm": True, **more}
        zero.update(contiguous_gradients=True, reduce_bucket_size="auto")
        if stage == 3:
            zero.update(
                stage3_prefetch_bucket_size="auto", stage3_param_persistence_threshold="auto"
            )
            # Each defaults to 1e9, which is an eighth of the whole model.
            sizes = "sub_group_size", "stage3_max_live_parameters", "stage3_max_reuse_distance"
            zero.update(dict.fromkeys(sizes, model.num_parameters() // 8))
        adam = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
        batch = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
        config = {"optimizer": {"type": "AdamW", "params": adam}, "zero_optimization": zero}
        return {"deepspeed": {**config, "bf16": {"enabled": True}, **dict.fromkeys(batch, "auto")}}

    return arguments


def _reflow(model: Any) -> Arguments:
    import os

    from deepspeed.runtime.reflow import reflow_utils

    # Reflow sets cores aside. With fewer than four hostadam uses them all, so Reflow may too.
    if len(cores := sorted(os.sched_getaffinity(0))) < 4:
        reflow_utils.plan_cpu_core_layout = lambda *_: (len(cores), cores, [cores], cores, cores)
    return _zero(3, reflow={})(model)


def _torchao(model: Any) -> Arguments:
    """Its weights and state are bf16, and it copies each gradient before that is clipped."""
    from torchao.optim import CPUOffloadOptimizer

    return {"optimizer": CPUOffloadOptimizer(model.parameters(), lr=LEARNING_RATE, fused=True)}


def _fsdp2(cpu_offload: bool) -> Callable[[Any], Arguments]:
    return lambda _: {"fsdp": True, "fsdp_config": {"version": 2, "cpu_offload": cpu_offload}}


CEILING, README = "gpu", "readme"
CONTENDERS = {
    CEILING: Contender("Fused AdamW on the GPU, all in bf16", 8, 0),
    README: Contender("hostadam `--state-dtype int8`", 2.3, 6.2, flags=README_FLAGS),
    **{
        name: Contender(f"The same with `{flags}`", gpu, 6.2, flags=f"{README_FLAGS} {flags}")
        for name, gpu, flags in (
            ("overlap", 2.3, "--overlap"),
            ("all-leave", 2.3, "--offload-gradients true"),
            ("none-leave", 4.2, "--offload-gradients false"),
        )
    },
    "plain": Contender("hostadam with no flags", 2.3, 12, flags=""),
    "paged": Contender(
        "`paged_adamw_8bit`", 4.2, 2.1, lambda _: {"optim": "paged_adamw_8bit"}, needs_hardware=True
    ),
    "zero2": Contender("ZeRO-2 offload", 2.5, 24, _zero(2), is_distributed=True),
    "zero2+hostadam": Contender("ZeRO-2 on hostadam", 2.5, 24, _zero(2), "--overlap", True),
    "zero3": Contender("ZeRO-3 offload", 2.8, 24, _zero(3), is_distributed=True),
    "zero3+hostadam": Contender("ZeRO-3 on hostadam", 2.8, 24, _zero(3), "--overlap", True),
    "reflow": Contender("DeepSpeed's Reflow", 4.5, 24, _reflow, is_distributed=True),
    "torchao": Contender("torchao's offload, all in bf16", 4.2, 12, _torchao),
    "fsdp2": Contender("FSDP2 with CPU offload", 1, 24, _fsdp2(True), is_distributed=True),
    "fsdp2+hostadam": Contender("FSDP2 on hostadam", 7, 24, _fsdp2(False), "--overlap", True),
}
