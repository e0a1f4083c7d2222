"""`optim` and `optim_args`. scripts/check_front_ends.py also runs these on transformers 4.57."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers import HfArgumentParser, Trainer, TrainingArguments

import hostadam
from help_text import causal_lm, samples_for

ARGUMENTS = {
    "learning_rate": 0.003,
    "adam_beta1": 0.7,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-5,
    "weight_decay": 0.3,
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "use_cpu": True,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}
SAMPLES = samples_for(None)[:8]


@pytest.fixture
def trainer_with(tmp_path):
    from accelerate.state import AcceleratorState, GradientState

    def build(trainer_options=(), **arguments):
        args = TrainingArguments(str(tmp_path), **{**ARGUMENTS, **arguments})
        return Trainer(causal_lm(None), args, train_dataset=SAMPLES, **dict(trainer_options))

    AcceleratorState._reset_state(reset_partial_state=True)
    yield build
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def ours_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "hostadam"]


def test_it_trains_as_adamw_torch_does(trainer_with, caplog):
    stock, ours = trainer_with(optim="adamw_torch"), trainer_with(optim="hostadam")
    for trainer in (stock, ours):
        trainer.train()
    optimizer = ours.optimizer.optimizer
    assert type(optimizer) is hostadam.AdamW
    assert optimizer.updated_elements == 3 * ours.model.num_parameters()
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())
    assert ours_in(caplog) == [
        "hostadam: took over Trainer's optim=hostadam as hostadam.AdamW(); its 37K parameters "
        "will take 289 KiB of host memory"
    ]


def test_the_command_line_and_yaml_accept_it(tmp_path):
    (tmp_path / "job.yaml").write_text(f"output_dir: {tmp_path}\nuse_cpu: true\noptim: hostadam\n")
    parser = HfArgumentParser(TrainingArguments)
    words = ["--output_dir", str(tmp_path), "--use_cpu", "--optim", "hostadam"]
    (typed,) = parser.parse_args_into_dataclasses(words)
    (read,) = parser.parse_yaml_file(tmp_path / "job.yaml")
    for args in (typed, read, copy.deepcopy(read)):
        assert args.to_dict()["optim"] == "hostadam"
        assert issubclass(Trainer.get_optimizer_cls_and_kwargs(args)[0], hostadam.AdamW)
    # Whoever reads training_args.bin may not have hostadam.
    assert type(pickle.loads(pickle.dumps(read.optim))) is str


@pytest.mark.parametrize(
    "optim_args",
    [
        "state_dtype=int8,max_grad_norm=0.5,num_threads=None",
        " State-Dtype = INT8, max_grad_norm=5e-1, ",
        {"state_dtype": "int8", "max_grad_norm": 0.5},
    ],
)
@pytest.mark.parametrize("way", ["hostadam", "paged_adamw_8bit", "class"])
def test_optim_args_apply_however_hostadam_was_chosen(trainer_with, way, optim_args):
    if way == "class":
        choice = {"trainer_options": {"optimizer_cls_and_kwargs": (hostadam.AdamW, {"seed": 5})}}
    else:
        hostadam.enable(state_dtype="bfloat16", seed=5)
        choice = {"optim": way}
    optimizer = trainer_with(optim_args=optim_args, **choice).create_optimizer()
    assert (type(optimizer), optimizer.max_grad_norm) == (hostadam.AdamW, 0.5)
    for group in optimizer.param_groups:
        assert (group["state_dtype"], group["seed"]) == ("int8", 5)
        assert (group["lr"], group["betas"], group["eps"]) == (0.003, (0.7, 0.9), 1e-5)


@pytest.mark.parametrize(
    "optim",
    [
        *("adamw_torch", "adamw_torch_fused", "adamw_torch_4bit", "adamw_torch_8bit"),
        *("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"),
    ],
)
def test_each_adamw_is_taken_over_with_its_groups(trainer_with, caplog, optim):
    def described(optimizer):
        keys = ("betas", "eps", "weight_decay")
        return [
            (float(group["lr"]), *map(group.get, keys), [p.shape for p in group["params"]])
            for group in optimizer.param_groups
        ]

    pytest.importorskip("bitsandbytes")
    stock = trainer_with(optim=optim).create_optimizer()
    hostadam.enable()
    ours = trainer_with(optim=optim).create_optimizer()
    assert (type(ours), ours.updated_elements) == (type(stock), 0)
    assert described(ours) == described(stock)
    (line,) = ours_in(caplog)
    assert f"took over {type(stock).__module__}.{type(stock).__name__} as" in line


def test_another_update_rule_is_left_alone(trainer_with, caplog):
    hostadam.enable()
    assert type(trainer_with(optim="adafactor").create_optimizer()) is transformers.Adafactor
    assert "left transformers.optimization.Adafactor alone" in caplog.text


@pytest.mark.parametrize(
    ("optim_args", "message"),
    [
        ("state_dtyp=int8", "hostadam has no option 'state_dtyp'; its options are state_dtype"),
        ("int8", "hostadam has no option 'int8'"),
        ("state_dtype=int4", "optim_args 'state_dtype=int4': state_dtype must be"),
    ],
)
def test_bad_optim_args_are_refused(trainer_with, optim_args, message):
    with pytest.raises(ValueError, match=message):
        trainer_with(optim="hostadam", optim_args=optim_args).create_optimizer()


@pytest.mark.parametrize(
    ("is_enabled", "arguments", "message"),
    [
        (False, {"optim": "adamw_torch"}, "hostadam's options need optim=hostadam"),
        (True, {"optim": "adafactor"}, "hostadam's options need optim=hostadam"),
        (True, {"optim": "adamw_torch", "optim_args": "dtype=int8"}, "none of hostadam's options"),
        (
            False,
            {
                "optim": "hostadam",
                "trainer_options": {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})},
            },
            "was given its optimizer in another way",
        ),
    ],
)
def test_optim_args_that_have_no_effect_are_reported(
    trainer_with, caplog, is_enabled, arguments, message
):
    if is_enabled:
        hostadam.enable()
    trainer_with(**{"optim_args": "state_dtype=int8", "max_steps": 1, **arguments}).train()
    assert sum(message in line for line in ours_in(caplog)) == 1
