"""Which optimizers and configs hostadam takes over, beside DeepSpeed's own optimizers."""

import functools

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.ops.adam import DeepSpeedCPUAdam as StockCPUAdam

import engines
import hostadam
import reward_model
import toys
from engines import STAGES, TOLERANCE, config, logged, start, train
from hostadam._frameworks.deepspeed import engine as takeover_engine
from hostadam._placement import cost
from toys import PARAMETERS, assert_near, assert_same

pytestmark = pytest.mark.usefixtures("deepspeed_engines")

CALLERS = {
    "stock class": (StockCPUAdam, True),
    "stock class, L2": (lambda groups, **k: StockCPUAdam(groups, adamw_mode=False, **k), False),
    "torch AdamW": (torch.optim.AdamW, True),
    "torch Adam": (torch.optim.Adam, False),
}
OURS = {
    "AdamW": (hostadam.AdamW, True),
    "Adam": (hostadam.Adam, False),
    "FusedAdam": (lambda groups, **k: hostadam.FusedAdam(groups, adam_w_mode=False, **k), False),
    "DeepSpeedCPUAdam": (hostadam.DeepSpeedCPUAdam, True),
}


@functools.cache
def stock_run(stage, decoupled):
    hostadam.deepspeed.disable()
    settings = config(stage, "Adam", dtype="fp32", params={"adam_w_mode": decoupled})
    return train(start(settings), range(4))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("source", [*CALLERS, *OURS])
def test_the_callers_optimizer_keeps_its_decay_mode(stage, source):
    make, decoupled = {**CALLERS, **OURS}[source]
    if source in CALLERS:
        hostadam.deepspeed.enable()
    engine = start(config(stage, kind=None, dtype="fp32"), make)
    assert_near(train(engine, range(4)), stock_run(stage, decoupled), 1e-4)
    toys.assert_kernel_ran_on_shards(engine.basic_optimizer, PARAMETERS, 4)


@pytest.mark.parametrize(
    ("kind", "params", "offload", "decoupled"),
    [
        ("Adam", {}, True, True),
        ("Adam", {"adam_w_mode": False}, True, False),
        ("AdamW", {"torch_adam": True}, True, True),
        ("HostAdamW", {"num_threads": 1}, True, True),
        ("hostadamw", {"lr": "1e-2"}, False, True),
        ("HostAdam", {"bias_correction": True}, False, True),
        ("HostAdam", {"adam_w_mode": "false"}, True, False),
        ("HostAdam", {"decoupled_weight_decay": False, "torch_adam": True}, False, False),
    ],
)
@pytest.mark.parametrize("stage", [2, 3])
def test_names_in_the_json(stage, kind, params, offload, decoupled):
    hostadam.deepspeed.enable()
    engine = start(config(stage, kind, offload, "fp32", params=params))
    assert_near(train(engine, range(4)), stock_run(stage, decoupled), 1e-4)
    toys.assert_kernel_ran_on_shards(engine.basic_optimizer, PARAMETERS, 4)


@pytest.mark.parametrize(
    ("kind", "params"),
    [("AdamW", {}), ("AdamW", {"torch_adam": True}), ("Adam", {"bias_correction": False})],
)
def test_our_names_take_deepspeeds_defaults(kind, params):
    def run(name):
        settings = config(2, name, dtype="fp32", params={**params, "lr": 0.1})
        del settings["optimizer"]["params"]["weight_decay"]
        return train(start(settings), range(3))

    assert_near(run(f"Host{kind}"), run(kind), 1e-4)


@pytest.mark.parametrize("caller", [None, StockCPUAdam, torch.optim.AdamW])
def test_options_need_no_optimizer_block_and_keep_the_groups(caller):
    expected = train(start(config(2, "HostAdamW", params={"state_dtype": "bfloat16"})), range(3))
    hostadam.deepspeed.enable(state_dtype="BFloat16", num_threads="1")
    engine = start(config(2, None if caller else "AdamW"), caller)
    assert_same(train(engine, range(3)), expected)
    assert engine.basic_optimizer.stats()["threads"] == 1
    assert [group["weight_decay"] for group in engine.basic_optimizer.param_groups] == [0.3, 0]


def test_the_json_comes_before_the_options_and_bad_options_are_refused():
    hostadam.deepspeed.enable(state_dtype="bfloat16")
    engine = start(config(2, params={"state_dtype": "float32"}))
    train(engine, range(1))
    assert {moment.dtype for moment in toys.moments(engine.basic_optimizer)} == {torch.float32}
    for name in ("state_dtype", "seed", "num_threads", "overlap"):
        with pytest.raises(ValueError, match=name):
            hostadam.deepspeed.enable(**{name: "many"})
    for name, value in {"state_dtype": "INT8", "max_grad_norm": 1, "weight_bits": 24}.items():
        with pytest.raises(ValueError, match="DeepSpeed"):
            hostadam.deepspeed.enable(**{name: value})


def test_what_is_refused_at_the_start_is_refused_later_too():
    engine = start(config(2, "HostAdamW"))
    with pytest.raises(ValueError, match="set gradient_clipping"):
        engine.basic_optimizer.max_grad_norm = 1.0
    engine.basic_optimizer.param_groups[1]["state_dtype"] = "int8"
    with pytest.raises(ValueError, match="cannot reshard int8 state"):
        train(engine, range(1))
    assert engine.basic_optimizer.updated_elements == 0


def test_an_engine_of_another_optimizer_is_not_inspected(monkeypatch, caplog):
    monkeypatch.setattr(takeover_engine, "_obstacle", None)
    monkeypatch.setattr(takeover_engine, "Route", None)
    engine = start(config(2))
    assert type(engine.optimizer) is deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer
    assert logged(caplog) == []


def test_deepspeeds_class_stays_its_own_and_compiles_only_when_it_is_used(monkeypatch):
    def run():
        param = torch.linspace(-1, 1, 50, dtype=torch.bfloat16)
        param.grad = param.cos()
        optimizer = StockCPUAdam([param], 0.1, weight_decay=0.5, adamw_mode=False)
        loads_before = len(loads)
        optimizer.step_subgroup(0)
        assert type(optimizer) is StockCPUAdam
        return loads_before, [param, optimizer.state[0]["exp_avg"]]

    loads, module = [], deepspeed.ops.adam.cpu_adam
    builder = module.CPUAdamBuilder
    monkeypatch.setattr(module, "CPUAdamBuilder", lambda: loads.append(1) or builder())
    hostadam.deepspeed.enable()
    train(start(config(2, None), StockCPUAdam), range(1))
    loads_before, results = run()
    assert (loads_before, len(loads)) == (0, 1)
    hostadam.deepspeed.disable()
    assert_same(results, run()[1])


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_without_zero(dtype):
    ours = start(config(0, "HostAdamW", False, dtype))
    stock = start(config(0, "AdamW", False, dtype))
    assert_near(train(ours, range(4)), train(stock, range(4)), TOLERANCE[dtype])
    assert ours.basic_optimizer.updated_elements >= 4 * PARAMETERS


def test_part_of_the_step_on_the_device():
    zero = {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}
    engine = start(config(3, "HostAdamW", dtype="fp32", zero=zero))
    assert_near(train(engine, range(4))[:4], stock_run(3, True)[:4], 1e-4)
    assert engine.basic_optimizer.updated_elements > 0


def test_an_adopted_optimizer_keeps_its_scheduler():
    def run():
        module = toys.model()
        optimizer = torch.optim.AdamW(engines.groups(module), **toys.SETTINGS)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        settings = config(2, None, dtype="fp32", zero_force_ds_cpu_optimizer=False)
        engine, *_ = deepspeed.initialize(
            model=module, optimizer=optimizer, lr_scheduler=scheduler, config=settings
        )
        return train(engine, range(4)), optimizer

    expected, _ = run()
    hostadam.deepspeed.enable()
    results, optimizer = run()
    assert_near(results, expected, 1e-4)
    toys.assert_kernel_ran_on_shards(optimizer, PARAMETERS, 4)


def test_what_is_not_supported_is_left_on_stock_or_refused(caplog):
    masters = {"bf16": {"bf16_master_weights_and_grads": True}}
    hostadam.deepspeed.enable()
    for settings, reason in (
        (config(2, **masters), "it does not support bf16_master_weights_and_grads"),
        (config(2, offload=False), "the config has no offload_optimizer"),
    ):
        assert type(start(settings).basic_optimizer).__module__.startswith("deepspeed.")
        assert logged(caplog) == [f"hostadam: left the optimizer to DeepSpeed, because {reason}"]
    engine = start(config(2, None, **masters), StockCPUAdam)
    assert len(train(engine, range(1))) > 1
    assert type(engine.basic_optimizer) is StockCPUAdam
    # DeepSpeed imports these while it builds the first ZeRO-3 optimizer.
    start(config(3))
    assert deepspeed.runtime.superoffload.superoffload_utils.DeepSpeedCPUAdam is StockCPUAdam

    with pytest.raises(ValueError, match="does not support DeepSpeed's bf16_master_weights"):
        start(config(2, "HostAdamW", **masters))
    zero = {"offload_optimizer": {"device": "cpu", "super_offload": True}}
    with pytest.raises(ValueError, match="does not support DeepSpeed's super_offload"):
        start(config(3, None, zero=zero), hostadam.AdamW)
    with pytest.raises(ValueError, match="set gradient_clipping"):
        start(config(2, "HostAdamW", params={"max_grad_norm": 1.0}))
    with pytest.raises(ValueError, match="set gradient_clipping"):
        start(config(2, None), lambda groups, **k: hostadam.AdamW(groups, max_grad_norm=1.0))


def test_an_optimizer_that_was_converted_unasked_is_given_back(monkeypatch, caplog):
    # Each real obstacle needs DeepSpeed's own class or a compiled op.
    monkeypatch.setattr(takeover_engine, "_obstacle", lambda _: "this")
    hostadam.enable()
    try:
        engine = start(config(2, None, dtype="fp32"), torch.optim.AdamW)
    finally:
        hostadam.disable()
    assert type(engine.basic_optimizer) is torch.optim.AdamW
    assert logged(caplog)[-1].endswith("to DeepSpeed, because it does not support this")
    assert_near(train(engine, range(4)), stock_run(2, True), 1e-4)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ours", "ours"),
        ("named", "named"),
        ("stock", "ours"),
        ("ours", "stock"),
        ("named", "stock"),
    ],
)
def test_resume(folder, stage, first, second):
    def begin(which):
        (hostadam.deepspeed.disable if which == "stock" else hostadam.deepspeed.enable)()
        return start(config(stage, "HostAdamW" if which == "named" else "AdamW"))

    engine = begin(first)
    train(engine, range(3))
    engine.save_checkpoint(folder)
    expected = train(engine, range(3, 6))
    engine = begin(second)
    engine.load_checkpoint(folder)
    assert_near(train(engine, range(3, 6)), expected, 0 if first == second else TOLERANCE["bf16"])
    assert isinstance(engine.basic_optimizer, hostadam.Adam) == (second != "stock")
    assert all(state["step"] == 6 for state in engine.basic_optimizer.state.values())


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("kind", ["AdamW", "HostAdamW"])
def test_bfloat16_state_resumes_and_int8_is_refused(folder, stage, kind):
    hostadam.deepspeed.enable()
    settings = config(stage, kind, params={"state_dtype": "bfloat16"})
    engine = start(settings)
    assert_near(train(engine, range(3)), train(start(config(stage)), range(3)), 0.05)
    assert {moment.dtype for moment in toys.moments(engine.basic_optimizer)} == {torch.bfloat16}
    engine.save_checkpoint(folder)
    resumed = start(settings)
    resumed.load_checkpoint(folder)
    assert_same(train(resumed, range(3, 6)), train(engine, range(3, 6)))
    with pytest.raises(ValueError, match="cannot reshard int8 state"):
        start(config(stage, kind, params={"state_dtype": "int8"}))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_the_plan_counts_deepspeeds_host_buffers(stage, micro_batches):
    engine = start(config(stage, "HostAdamW", gradient_accumulation_steps=micro_batches))
    train(engine, range(2 * micro_batches))
    total = torch.tensor(engines.host_bytes(engine.optimizer)).cuda()
    dist.all_reduce(total)
    planned = PARAMETERS * cost.deepspeed_buffers(stage, torch.bfloat16, micro_batches > 1)
    assert planned == pytest.approx(total.item(), rel=0.05)


def test_the_reward_model_example(monkeypatch):
    engine, losses = reward_model.main(["--steps", "4"])
    hostadam.deepspeed.disable()
    monkeypatch.setattr(hostadam.deepspeed, "enable", lambda: None)
    stock, stock_losses = reward_model.main(["--steps", "4"])
    assert type(stock.basic_optimizer) is StockCPUAdam
    assert_near(losses, stock_losses, 0.002)
    assert_near(toys.moments(engine.basic_optimizer), toys.moments(stock.basic_optimizer), 0.02)
    count = sum(p.numel() for p in engine.module.parameters())
    toys.assert_kernel_ran_on_shards(engine.basic_optimizer, count, 4)
