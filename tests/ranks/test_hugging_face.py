"""Trainer and Accelerate."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from transformers import HfArgumentParser, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import hostadam
import toys
import trainer_fsdp
import trainer_zero3
from help_text import causal_lm, samples_for
from hostadam._optim import attach
from toys import SETTINGS, assert_near, assert_same

ZERO3 = Path(trainer_zero3.__file__).with_suffix(".json")
PARAMETERS = sum(p.numel() for p in causal_lm(None).parameters())
ARGUMENTS = [
    *("--max_steps=4", "--save_steps=2", "--logging_steps=1", "--per_device_train_batch_size=2"),
    *("--learning_rate=0.003", "--adam_beta1=0.7", "--adam_beta2=0.9", "--adam_epsilon=1e-5"),
    *("--weight_decay=0.3", "--max_grad_norm=0.5", "--disable_tqdm=true"),
]


def forget():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    unset_hf_deepspeed_config()


@pytest.fixture(autouse=True)
def _fresh_state(deepspeed_engines):
    yield
    forget()
    hostadam.disable()


def inner(trainer):
    if trainer.is_deepspeed_enabled:
        return trainer.deepspeed.basic_optimizer
    return trainer.optimizer.optimizer


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def check(folder, run, run_stock, arguments, tolerance, copies=1):
    """`run` follows `run_stock`, and resumes to the bits of its own whole run."""

    def launch(main, name, *more):
        forget()
        hostadam.disable()
        trainer = main(
            [*ARGUMENTS, *map(str, arguments), "--output_dir", str(folder / name), *more]
        )
        dist.barrier()
        return trainer

    whole = launch(run, "whole")
    toys.assert_kernel_ran_on_shards(inner(whole), PARAMETERS * copies, 4)
    resumed = launch(run, "resumed", "--resume_from_checkpoint", str(folder / "whole/checkpoint-2"))
    assert_same(losses(resumed), losses(whole))
    assert_same(toys.moments(inner(resumed)), toys.moments(inner(whole)))
    stock = launch(run_stock, "stock")
    assert not isinstance(inner(stock), hostadam.Adam)
    assert_near(losses(whole), losses(stock), tolerance / 10)
    assert_near(toys.moments(inner(whole)), toys.moments(inner(stock)), tolerance)


def script(kind=None, enable=False, dtype=torch.float32, overlap=None, takeover=None, words=()):
    def main(argv):
        if enable:
            hostadam.deepspeed.enable()
        if takeover is not None:
            hostadam.enable(**takeover)
        (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses([*argv, *words])
        trainer = Trainer(
            causal_lm(None, dtype),
            args,
            train_dataset=samples_for(None),
            optimizer_cls_and_kwargs=kind and (kind, {}),
        )
        if overlap is not None:
            hostadam.overlap(trainer, **overlap)
        trainer.train(args.resume_from_checkpoint)
        return trainer

    return main


def test_training_arguments_are_honoured(folder):
    check(folder, script(hostadam.AdamW), script(), [], 1e-4, dist.get_world_size())


def test_the_zero3_example(folder):
    arguments = ["--bf16", "--deepspeed", ZERO3]
    check(folder, trainer_zero3.main, script(), arguments, 0.03)


@pytest.fixture
def zero2_with_no_optimizer(folder):
    config = json.loads(ZERO3.read_text())
    del config["optimizer"]
    config["zero_optimization"]["stage"] = 2
    folder.mkdir(exist_ok=True)
    path = folder / f"{dist.get_rank()}.json"
    path.write_text(json.dumps(config))
    return ["--deepspeed", str(path)]


@pytest.mark.parametrize("run", [script(enable=True), script(hostadam.AdamW)])
def test_accelerates_substitution(folder, zero2_with_no_optimizer, run):
    check(folder, run, script(), zero2_with_no_optimizer, 1e-4)


def deepspeed_arguments(folder, offload=None, optimizer=None):
    config = json.loads(ZERO3.read_text())
    config["zero_optimization"].update(stage=2, offload_optimizer=offload or {"device": "none"})
    block = config.pop("optimizer")
    if optimizer is not None:
        config["optimizer"] = {**block, "type": optimizer}
    folder.mkdir(exist_ok=True)
    (path := folder / f"{dist.get_rank()}.json").write_text(json.dumps(config))
    return ["--deepspeed", str(path)]


@pytest.mark.parametrize("way", ["ddp", "fsdp", "zero", "zero-offload"])
def test_the_takeover_on_several_ranks(folder, caplog, way):
    """The job asks for bitsandbytes, and runs as with the AdamW that this stands for."""
    arguments = []
    if way == "fsdp":
        arguments = ["--fsdp", "full_shard auto_wrap", "--fsdp_config", '{"version": 2}']
    elif way != "ddp":
        arguments = deepspeed_arguments(folder, {"device": "cpu"} if "offload" in way else None)
    run = script(
        takeover={"overlap": True, "state_dtype": "float32"}, words=["--optim=paged_adamw_8bit"]
    )
    check(folder, run, script(), arguments, 1e-4, dist.get_world_size() if way == "ddp" else 1)
    # The whole run and the resumed one each log one line, on the first rank.
    assert caplog.text.count("hostadam: took over") == (2 if dist.get_rank() == 0 else 0)


def test_our_name_applies_to_the_optimizer_of_deepspeeds_config(folder):
    def run(optimizer, *words):
        forget()
        arguments = deepspeed_arguments(folder, {"device": "cpu"}, optimizer)
        return script()([*ARGUMENTS, *arguments, "--output_dir", str(folder), *words])

    ours, stock = (
        run("Adam", "--optim=hostadam", "--optim_args=num_threads=1,seed=3"),
        run("Adam"),
    )
    toys.assert_kernel_ran_on_shards(inner(ours), PARAMETERS, 4)
    assert inner(ours).defaults["seed"] == 3
    assert_near(losses(ours), losses(stock))
    assert_near(toys.moments(inner(ours)), toys.moments(inner(stock)), 1e-4)
    with pytest.raises(ValueError, match="the DeepSpeed config has the optimizer 'Lamb'"):
        run("Lamb", "--optim=hostadam")


@pytest.mark.parametrize("shards", [False, True])
def test_overlap(folder, shards):
    arguments = []
    if shards:
        arguments = ["--fsdp", "full_shard auto_wrap", "--fsdp_config", '{"version": 2}']
    arguments = [*arguments, "--gradient_accumulation_steps=2"]
    copies = 1 if shards else dist.get_world_size()
    check(
        folder,
        script(hostadam.AdamW, overlap={"offload_gradients": True}),
        script(),
        arguments,
        1e-4,
        copies,
    )


def test_overlap_refuses_deepspeed(folder, zero2_with_no_optimizer):
    with pytest.raises(ValueError, match="DeepSpeed"):
        script(hostadam.AdamW, overlap={})(
            [*ARGUMENTS, *zero2_with_no_optimizer, "--output_dir", str(folder)]
        )


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("state_dict_type", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_the_fsdp_example(folder, version, state_dict_type):
    if version == 1 and dist.get_world_size() == 1:
        pytest.skip("FSDP1 does not shard on one rank; see the limits in docs/frameworks.md")
    config = {"version": version, "state_dict_type": state_dict_type, "sync_module_states": False}
    arguments = ["--fsdp", "full_shard auto_wrap", "--bf16", "--fsdp_config", json.dumps(config)]
    check(folder, trainer_fsdp.main, script(dtype=torch.bfloat16), arguments, 0.03)


class ThirdPartyAdamW(torch.optim.Adam):
    """Like bitsandbytes' classes, it is an AdamW by name and not by descent."""

    def __init__(self, params):
        super().__init__(params)
        for group in self.param_groups:
            del group["decoupled_weight_decay"]


def test_a_third_party_adamw_stays_decoupled(folder, zero2_with_no_optimizer):
    arguments = [*ARGUMENTS, *zero2_with_no_optimizer, "--output_dir", str(folder)]
    optimizer = inner(script(ThirdPartyAdamW, enable=True)(arguments))
    toys.assert_kernel_ran_on_shards(optimizer, PARAMETERS, 4)
    assert all(group["decoupled_weight_decay"] for group in attach.ours(optimizer).param_groups)


@pytest.mark.parametrize("kind", [hostadam.AdamW, torch.optim.AdamW])
def test_accelerate_alone_resumes_on_the_host(folder, kind):
    hostadam.enable()

    def begin():
        forget()
        accelerator = Accelerator()
        module = toys.model(torch.bfloat16)
        optimizer = kind(module.parameters(), **SETTINGS)
        return accelerator, *accelerator.prepare(module, optimizer)

    accelerator, module, optimizer = begin()
    toys.train(module, optimizer, range(2), torch.bfloat16)
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    expected = toys.train(module, optimizer, range(2, 4), torch.bfloat16), toys.moments(optimizer)

    accelerator, module, optimizer = begin()
    accelerator.load_state(folder)
    assert all(state["exp_avg"].is_cpu for state in optimizer.state.values())
    assert_same(toys.train(module, optimizer, range(2, 4), torch.bfloat16), expected[0])
    assert_same(toys.moments(optimizer), expected[1])


def test_our_attributes_work_through_accelerates_wrapper():
    module = toys.model()
    bare = hostadam.AdamW(module.parameters(), grad_norm_group="replicated")
    theirs = torch.optim.AdamW(module.parameters())
    module, wrapper, other = Accelerator().prepare(module, bare, theirs)
    wrapper.max_grad_norm = 0.5
    wrapper.overlap(module)
    toys.train(module, wrapper, range(1))
    wrapper.synchronize()
    assert bare.max_grad_norm == 0.5 < wrapper.grad_norm
    assert (wrapper.updated_elements, wrapper.skipped_steps) == (toys.PARAMETERS, 0)
    assert wrapper.stats()["overlap"] is not None

    assert not hasattr(other, "max_grad_norm")
    other.max_grad_norm = 2.0
    assert (other.max_grad_norm, hasattr(theirs, "max_grad_norm")) == (2.0, False)
