"""A job moves over from bitsandbytes, torchao or apex. Their own decoders are the reference."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hostadam
from twins import (
    FORMATS,
    assert_follows,
    assert_same_bits,
    run_python,
    snapshot,
    through_a_file,
)

bnb = pytest.importorskip("bitsandbytes")

SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.2}
NESTED = "__bnb_optimizer_quant_state__"
# bitsandbytes quantizes the state of a weight from 4,096 elements on, and pages it from 100,000.
SHAPES = [(401, 257), (64, 64), (13,)]


def step(optimizer, params, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        param.grad = torch.randn(param.shape, generator=generator).to(param.device, param.dtype)
    optimizer.step()


def trained(kind, shapes=SHAPES, place=torch.clone, dtype=torch.float32, **options):
    params = [place(torch.randn(shape).to(dtype)).requires_grad_() for shape in shapes]
    optimizer = kind(params, **SETTINGS, **options)
    for seed in range(3):
        step(optimizer, params, seed)
    return params, optimizer


def loaded(params, saved, kind=hostadam.AdamW, **options):
    twins = [param.detach().clone().requires_grad_() for param in params]
    optimizer = kind(twins, **options)
    optimizer.load_state_dict(saved)
    return twins, optimizer


def their_moments(state, blocksize=256):
    def decoded(n):
        values = state[f"state{n}"].cpu()
        if values.is_floating_point():
            return values
        scales, table = state[f"absmax{n}"].cpu(), state[f"qmap{n}"].cpu()
        flat = bnb.functional.dequantize_blockwise(
            values.flatten(), absmax=scales, code=table, blocksize=blocksize
        )
        return flat.view(values.shape)

    return {"exp_avg": decoded(1), "exp_avg_sq": decoded(2)}


@pytest.mark.parametrize("name", ["AdamW32bit", "AdamW8bit", "PagedAdamW32bit", "PagedAdamW8bit"])
@pytest.mark.filterwarnings("ignore:Paged optimizers are not supported")
def test_the_next_step_is_the_one_that_bitsandbytes_takes(place, name):
    params, theirs = trained(getattr(bnb.optim, name), place=place)
    # hostadam.Adam would decay in the other way, unless it knows whose checkpoint this is.
    twins, ours = loaded(params, through_a_file(theirs.state_dict()), hostadam.Adam)
    for param, twin in zip(params, twins, strict=True):
        expected = {**their_moments(theirs.state[param]), "step": torch.tensor(3.0)}
        assert_same_bits(ours.state[twin], expected)
    step(theirs, params, 3)
    step(ours, twins, 3)
    assert ours.updated_elements == sum(param.numel() for param in params)
    torch.testing.assert_close(twins, params, rtol=2e-6, atol=2e-7)


@settings(max_examples=15)
@given(
    shape=st.lists(st.integers(1, 24), min_size=1, max_size=3) | st.just([17, 19, 23]),
    state_dtype=st.sampled_from(FORMATS),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    is_nested=st.booleans(),
)
def test_any_shape_loads_as_its_decoded_moments_would(shape, state_dtype, dtype, is_nested):
    (param,), theirs = trained(bnb.optim.AdamW8bit, [shape], dtype=dtype, min_8bit_size=1)
    # Older releases save the dictionary that torch's base class gives.
    saved = theirs.state_dict() if is_nested else torch.optim.Optimizer.state_dict(theirs)
    plain = {**saved, "state": {0: {"step": 3, **their_moments(theirs.state[param])}}}
    results = [loaded([param], one, state_dtype=state_dtype) for one in (saved, plain)]
    for twins, ours in results:
        step(ours, twins, 3)
    assert_same_bits(*(snapshot(ours) for _, ours in results))


def test_the_larger_blocks_of_older_releases():
    (param,), theirs = trained(bnb.optim.AdamW32bit, [(70, 100)])
    state = dict(theirs.state[param])
    for n, signed in ((1, True), (2, False)):
        table = bnb.functional.create_dynamic_map(signed=signed)
        codes, how = bnb.functional.quantize_blockwise(state[f"state{n}"], table, blocksize=2048)
        state.update({f"state{n}": codes, f"qmap{n}": table, f"absmax{n}": how.absmax})
    (twin,), ours = loaded([param], {**theirs.state_dict(), "state": {0: state}})
    assert_same_bits(ours.state[twin], {**their_moments(state, 2048), "step": torch.tensor(3.0)})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("Lion8bit", {}, "lacks the state2"),
        ("AdEMAMix8bit", {}, "betas must be a pair"),
        ("AdamW8bit", {"absmax2": None}, "lacks the absmax2"),
        ("AdamW8bit", {"absmax1": torch.ones(3)}, "are not bitsandbytes' 8-bit format"),
        ("AdamW8bit", {"qmap1": torch.ones(16)}, "are not bitsandbytes' 8-bit format"),
        ("AdamW8bit", {"state2": torch.ones(64, 63)}, r"state2 has shape \[64, 63\], not"),
    ],
)
def test_other_state_is_refused_and_changes_nothing(name, change, message):
    params, ours = trained(hostadam.AdamW, [(64, 64)])
    twin = params[0].detach().clone().requires_grad_()
    step(theirs := getattr(bnb.optim, name)([twin]), [twin], 0)
    saved, before = theirs.state_dict(), snapshot(ours)
    saved["state"][0][NESTED].update(change)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(saved)
    assert_same_bits(snapshot(ours), before)


def test_moments_are_decoded_one_weight_at_a_time_and_without_bitsandbytes():
    run_python("""
        import sys, torch, hostadam
        from pathlib import Path
        from twins import memory
        count, size = 64, 1 << 19
        codes, table = torch.ones(size, dtype=torch.uint8), torch.linspace(0, 1, 256)
        entry = {"step": 1, "state1": codes, "state2": codes, "qmap1": table, "qmap2": table}
        entry.update(absmax1=torch.ones(size // 256), absmax2=torch.ones(size // 256))
        group = {"params": list(range(count)), "lr": 0.1, "betas": (0.9, 0.99)}
        optimizer = hostadam.AdamW([torch.empty(size) for _ in range(count)], state_dtype="int8")
        Path("/proc/self/clear_refs").write_text("5")
        start = memory("VmHWM")
        state = dict.fromkeys(range(count), entry)
        optimizer.load_state_dict({"state": state, "param_groups": [group]})
        # The state takes 2.125 bytes an element, and all its moments as floats would take 8 more.
        growth = (memory("VmHWM") - start) / (count * size)
        assert 2 < growth < 4, growth
        assert "bitsandbytes" not in sys.modules
    """)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_checkpoints(name):
    kind = getattr(pytest.importorskip("torchao.optim"), name)
    with torch.compiler.set_stance("force_eager"):
        params, theirs = trained(kind, [(64, 128), (13,)])
        twins, ours = loaded(params, through_a_file(theirs.state_dict()))
        step(theirs, params, 3)
    step(ours, twins, 3)
    torch.testing.assert_close(twins, params, rtol=2e-6, atol=2e-7)


def torchaos_with_a_maximum():
    """torchao quantizes the maximum like the second moment, but cannot update it in eager mode."""
    kind = pytest.importorskip("torchao.optim").AdamW8bit
    with torch.compiler.set_stance("force_eager"):
        params, theirs = trained(kind, [(64, 128)] * 2)
    saved = theirs.state_dict()
    saved["param_groups"][0]["amsgrad"] = True
    for entry in saved["state"].values():
        maximum = through_a_file(entry)["exp_avg_sq"].copy_(torch.rand(64, 128))
        entry.update(max_exp_avg_sq=maximum, visits=5)
    return params, saved


@pytest.mark.parametrize("state_dtype", ["float32", "int8"])
def test_torchaos_maximum_and_a_programs_own_keys_are_kept(state_dtype):
    params, saved = torchaos_with_a_maximum()
    twins, ours = loaded(params, saved, state_dtype=state_dtype)
    for twin, entry in zip(twins, saved["state"].values(), strict=True):
        assert_same_bits(ours.state[twin]["max_exp_avg_sq"], entry["max_exp_avg_sq"].dequantize())
        assert ours.state[twin]["visits"] == 5


@pytest.mark.parametrize("key", ["exp_avg", "max_exp_avg_sq"])
@pytest.mark.parametrize("part", ["scale", "codes", "qmap"])
def test_a_torchao_checkpoint_that_was_cut_short_changes_nothing(key, part):
    _, saved = torchaos_with_a_maximum()
    setattr(moment := saved["state"][1][key], part, getattr(moment, part)[:3])
    params, ours = trained(hostadam.AdamW, [(64, 128)] * 2)
    before = snapshot(ours)
    with pytest.raises(ValueError, match=f"parameter 1 .* its {key} "):
        ours.load_state_dict(saved)
    assert_same_bits(snapshot(ours), before)
    step(ours, params, 3)


def test_apexs_checkpoints_count_steps_in_the_group():
    params, theirs = trained(torch.optim.AdamW)
    saved = copy.deepcopy(theirs.state_dict())
    for entry in saved["state"].values():
        del entry["step"]
    saved["param_groups"] = [{**SETTINGS, "bias_correction": True, "step": 3, "params": [0, 1, 2]}]
    twins, ours = loaded(params, saved, hostadam.FusedAdam)
    step(theirs, params, 3)
    step(ours, twins, 3)
    for param, twin in zip(params, twins, strict=True):
        assert_follows(twin, ours.state[twin], param, theirs.state[param])
