"""`hostadam.enable()`, for optimizers that a script builds itself."""

import copy
import functools
import importlib
import pickle
import re
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hostadam
from hostadam._frameworks import adoption, switch, table
from twins import assert_follows, assert_same_bits, snapshot

SETTINGS = {"lr": 0.05, "betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 0.3}
BITSANDBYTES_ADAMS = [
    f"{paged}{rule}{bits}"
    for paged in ("", "Paged")
    for rule in ("Adam", "AdamW")
    for bits in ("", "8bit", "32bit")
]


def is_taken_over(optimizer):
    return hasattr(optimizer, "updated_elements")


def weights(dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    shapes = [(40, 9), (7,)]
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def grouped(params):
    return [{"params": params[:1]}, {"params": params[1:], "lr": 0.2, "weight_decay": 0.0}]


def train(optimizer, steps=3):
    generator = torch.Generator().manual_seed(2)
    params = [param for group in optimizer.param_groups for param in group["params"]]
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(steps):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(param.dtype)
        optimizer.step()
        scheduler.step()
    return params


def check_against_stock(build, keys=("exp_avg", "exp_avg_sq")):
    """The optimizer that `build` gives under the takeover follows the one it gives without."""
    hostadam.disable()
    stock = build(grouped(weights()))
    hostadam.enable()
    ours = build(grouped(weights()))
    assert not is_taken_over(stock)
    for param, twin in zip(train(ours), train(stock), strict=True):
        state = stock.state[twin]
        moments = {"exp_avg": state[keys[0]], "exp_avg_sq": state[keys[1]]}
        assert_follows(param, ours.state[param], twin, {"step": state["step"], **moments})
    assert ours.updated_elements == 3 * 367
    return ours


@settings(max_examples=20)
@given(
    name=st.sampled_from(["Adam", "AdamW"]),
    flags=st.fixed_dictionaries(dict.fromkeys(["amsgrad", "maximize", "fused"], st.booleans())),
    decoupled=st.booleans(),
    weight_decay=st.floats(0, 0.5),
    beta1=st.floats(0, 0.95),
)
def test_torchs_classes_keep_their_settings(name, flags, decoupled, weight_decay, beta1):
    options = {**SETTINGS, **flags, "weight_decay": weight_decay, "betas": (beta1, 0.9)}
    if name == "Adam":
        options["decoupled_weight_decay"] = decoupled
    ours = check_against_stock(lambda groups: getattr(torch.optim, name)(groups, **options))
    assert type(ours) is getattr(torch.optim, name)


@pytest.mark.parametrize("name", BITSANDBYTES_ADAMS)
@pytest.mark.filterwarnings("ignore:Paged optimizers are not supported")
def test_bitsandbytes_classes(name):
    """These weights are too small for it to quantize their state, so it is an exact reference."""
    kind = getattr(pytest.importorskip("bitsandbytes").optim, name)
    check_against_stock(lambda groups: kind(groups, **SETTINGS), ("state1", "state2"))


@pytest.mark.parametrize("name", ["Adam8bit", "AdamW8bit", "AdamW4bit", "AdamFp8"])
def test_torchaos_classes(name):
    kind = getattr(pytest.importorskip("torchao.optim"), name)
    with torch.compiler.set_stance("force_eager"):
        check_against_stock(lambda groups: kind(groups, **SETTINGS))


@pytest.fixture
def apex_fused_adam(monkeypatch, tmp_path):
    """apex needs a CUDA compiler. This has its module, and what its constructor leaves behind."""
    (tmp_path / "apex/optimizers").mkdir(parents=True)
    (tmp_path / "apex/optimizers/fused_adam.py").write_text(
        "import torch\n"
        "class FusedAdam(torch.optim.Optimizer):\n"
        "    def __init__(self, params, adam_w_mode, capturable=False, **settings):\n"
        "        super().__init__(params, {'bias_correction': True, **settings})\n"
        "        self.adam_w_mode, self.capturable = int(adam_w_mode), capturable\n"
        "    def step(self, closure=None): raise NotImplementedError\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("apex.optimizers.fused_adam").FusedAdam
    for name in ("apex", "apex.optimizers", "apex.optimizers.fused_adam"):
        del sys.modules[name]


def test_apexs_class(apex_fused_adam):
    for decoupled, reference in ((True, torch.optim.AdamW), (False, torch.optim.Adam)):

        def build(groups, decoupled=decoupled, reference=reference):
            if switch.current is None:
                return reference(groups, **SETTINGS)
            return apex_fused_adam(groups, decoupled, **SETTINGS)

        check_against_stock(build).zero_grad()
    assert not is_taken_over(apex_fused_adam(weights(), True, capturable=True))
    assert next(p for p in table.PATCHES if "apex" in p.module).status is table.Status.APPLIED


class WithExtras(torch.optim.AdamW):
    def __init__(self, params):
        super().__init__(params, **SETTINGS)
        self.label = "mine"

    def rates(self):
        return [group["lr"] for group in self.param_groups]


def test_a_subclass_that_only_adds_is_taken_over_and_keeps_what_it_added():
    ours = check_against_stock(WithExtras)
    assert type(ours) is WithExtras
    assert type(ours)(weights()).defaults["lr"] == SETTINGS["lr"]
    assert (ours.label, ours.rates()) == ("mine", [0.05 / 8, 0.2 / 8])
    for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert type(twin) is WithExtras
        assert is_taken_over(twin)
        assert_same_bits(snapshot(twin), snapshot(ours))


class OwnStep(torch.optim.AdamW):
    @functools.wraps(torch.optim.AdamW.step)
    def step(self, closure=None):
        return super().step(closure)


class OwnState(torch.optim.Adam):
    def _init_group(self, *args):
        return super()._init_group(*args)


def bitsandbytes_class(name, **options):
    return lambda p: getattr(pytest.importorskip("bitsandbytes").optim, name)(p, **options)


def with_max_unorm(params):
    module = pytest.importorskip("bitsandbytes.optim.optimizer")
    return module.Optimizer2State("adam", params, max_unorm=0.5)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (torch.optim.SGD, "it is not an Adam or AdamW"),
        (torch.optim.NAdam, "it is not an Adam or AdamW"),
        (OwnStep, "it has its own step()"),
        (OwnState, "it has its own _init_group()"),
        (lambda p: torch.optim.AdamW(p, capturable=True), "it is capturable"),
        (lambda p: torch.optim.Adam([{"params": p, "differentiable": True}]), "differentiable"),
        (bitsandbytes_class("Lion8bit"), "it is not an Adam or AdamW"),
        (bitsandbytes_class("AdEMAMix"), "its update rule is ademamix"),
        (bitsandbytes_class("LAMB"), "its update rule is lamb"),
        (with_max_unorm, "max_unorm=0.5 changes its update"),
    ],
)
def test_what_is_left_alone_says_why(caplog, build, reason):
    hostadam.enable()
    optimizer = build(weights())
    assert not is_taken_over(optimizer)
    (line,) = caplog.messages
    assert line.startswith(f"hostadam: left {adoption.class_name(optimizer)} alone, because ")
    assert reason in line


def test_a_hyperparameter_that_bitsandbytes_overrides_is_never_lost(monkeypatch, caplog):
    optim = pytest.importorskip("bitsandbytes").optim
    monkeypatch.setattr(optim.GlobalOptimManager, "_instance", None)
    manager = optim.GlobalOptimManager.get_instance()

    def run():
        params = weights()
        optimizer = optim.AdamW8bit(params, **SETTINGS)
        manager.override_config(params[0], "optim_bits", 32)
        train(optimizer)
        assert is_taken_over(optimizer) == (switch.current is not None)
        manager.override_config(params[1], "lr", 0.5)
        return train(optimizer), optimizer.state_dict()["param_groups"]

    expected = run()
    hostadam.enable(overlap=True, offload_gradients=True)
    params, groups = run()
    torch.testing.assert_close(params, expected[0])
    assert groups == expected[1]
    assert "gave bitsandbytes.optim.adamw.AdamW8bit back, because GlobalOptimManager" in caplog.text
    assert not is_taken_over(optim.AdamW8bit(params))


def test_options_apply_and_the_line_gives_the_memory_that_is_then_taken(caplog):
    hostadam.enable(state_dtype="INT8", seed="7", max_grad_norm="0.5", num_threads=1)
    params = [torch.ones(4000, 640, dtype=torch.bfloat16, requires_grad=True), torch.ones(99999)]
    optimizer = torch.optim.AdamW(params)
    params[0].grad = torch.ones_like(params[0])
    optimizer.step()
    assert caplog.messages == [
        "hostadam: took over torch.optim.adamw.AdamW as hostadam.AdamW(state_dtype=int8, seed=7, "
        "max_grad_norm=0.5, num_threads=1); its 2.56M parameters will take 10.1 MiB of host memory"
    ]
    stats = optimizer.stats()
    assert stats["host_bytes"]["total"] - stats["host_bytes"]["staging"] == 10_560_000
    assert stats["grad_norm"] == 1600
    assert stats["threads"] == 1


@pytest.mark.parametrize(
    ("accumulation_dtype", "sizes"), [("float32", ["12 MiB", "14 MiB"]), ("bfloat16", ["12 MiB"])]
)
def test_overlap_applies_and_the_line_counts_its_gradients(caplog, accumulation_dtype, sizes):
    hostadam.enable(overlap="true", offload_gradients=True, accumulation_dtype=accumulation_dtype)
    param = torch.ones(1024, 1024, dtype=torch.bfloat16, requires_grad=True)
    optimizer = torch.optim.AdamW([param])
    assert re.findall(r"\d+ MiB", caplog.text) == sizes
    for micro_batches, size in enumerate(sizes, 1):
        for _ in range(micro_batches):
            param.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        taken = optimizer.stats()["host_bytes"]
        assert f"{(taken['total'] - taken['staging']) / 2**20:g} MiB" == size


def test_disable_affects_only_later_optimizers():
    hostadam.enable()
    before = torch.optim.AdamW(weights())
    hostadam.disable()
    train(before)
    assert before.updated_elements == 3 * 367
    assert not is_taken_over(torch.optim.AdamW(weights()))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"state_dtype": "int4"}, "state_dtype must be"), ({"lr": 0.1}, "has no option 'lr'")],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        hostadam.enable(**options)
    assert not is_taken_over(torch.optim.AdamW(weights()))


def test_the_programs_own_hostadam_keeps_its_arguments_and_says_so(caplog):
    hostadam.enable(state_dtype="int8")
    assert "state_dtype" not in hostadam.AdamW(weights()).defaults
    assert "not the state_dtype given to the takeover" in caplog.text


def test_there_is_one_switch(caplog):
    pytest.importorskip("deepspeed")
    hostadam.enable(seed=1)
    hostadam.deepspeed.enable(state_dtype="bfloat16")
    torch.optim.AdamW(weights())
    assert "seed=1, state_dtype=bfloat16" in caplog.text
    hostadam.deepspeed.disable()
    assert switch.current is None


def test_a_lazy_module():
    hostadam.enable(overlap=True, offload_gradients=True)
    model = torch.nn.LazyLinear(2)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(3)).sum().backward()
        optimizer.step()
    assert (optimizer.updated_elements, optimizer.stats()["host_bytes"]["gradients"]) == (16, 32)


@pytest.mark.parametrize(
    ("package", "name", "options", "expected"),
    [
        ("bitsandbytes.optim", "PagedAdamW8bit", {}, "exp_avg_int8"),
        ("bitsandbytes.optim", "AdamW32bit", {}, "exp_avg"),
        ("bitsandbytes.optim", "AdamW8bit", {"state_dtype": "float32"}, "exp_avg"),
        ("torchao.optim", "AdamW4bit", {}, "exp_avg_int8"),
    ],
)
@pytest.mark.filterwarnings("ignore:Paged optimizers are not supported")
def test_the_precision_of_the_state_follows_the_job(package, name, options, expected):
    hostadam.enable(**options)
    optimizer = getattr(pytest.importorskip(package), name)([torch.ones(8192, requires_grad=True)])
    train(optimizer)
    assert expected in optimizer.state_dict()["state"][0]


def test_a_parameter_that_bitsandbytes_keeps_in_32_bits_stays_so(monkeypatch):
    optim = pytest.importorskip("bitsandbytes").optim
    monkeypatch.setattr(optim.GlobalOptimManager, "_instance", None)
    hostadam.enable()
    model = torch.nn.Sequential(torch.nn.Embedding(64, 64), torch.nn.Linear(64, 64, bias=False))
    optimizer = optim.AdamW8bit(model.parameters())
    optimizer.mng.register_module_override(model[0], "weight", {"optim_bits": 32})
    train(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer)
    assert ["exp_avg" in entry for entry in optimizer.state_dict()["state"].values()] == [
        True,
        False,
    ]
