"""What jobs need of the simulated GPU, and the timed mode's charges beside hand arithmetic."""

import json
import subprocess
import sys
import textwrap

import pytest
import torch

from twins import run_python

pytestmark = pytest.mark.usefixtures("simulator")
KERNEL, COPY = 2e-6, 4e-6
SIDE = 4096
BYTES = 2 * SIDE**2
CHARGES = f"""
    import json, time, torch, hostadam, simulated_gpu as simulator
    from torch.nn.functional import scaled_dot_product_attention as attention

    def busy():
        return [sum(b - a for a, b in simulator.busy_intervals(unit)) for unit in simulator.UNITS]

    def charged(work):
        torch.cuda.synchronize()
        simulator.configure()
        before, start = busy(), time.monotonic()
        work()
        torch.cuda.synchronize()
        counts, seconds = simulator.counts(), time.monotonic() - start
        return {{
            "busy": [after - first for after, first in zip(busy(), before)],
            "bytes": [counts.downloaded_bytes, counts.uploaded_bytes],
            "seconds": seconds,
        }}

    def on_two_streams(*pairs):
        for target, source in pairs:
            with torch.cuda.Stream():
                target.copy_(source, non_blocking=True)

    square, other = torch.empty(2, {SIDE}, {SIDE}, dtype=torch.bfloat16, device="cuda")
    heads, pageable = square.view(1, 32, {SIDE}, 128), square.cpu()
    pinned = pageable.pin_memory()
    square.grad = other
    works = {{
        "product": lambda: square @ other,
        "sum": lambda: square + other,
        "attention": lambda: attention(heads, heads, heads, is_causal=True),
        "two downloads": lambda: on_two_streams((pinned, square), (pinned, other)),
        "down and up": lambda: on_two_streams((pinned, square), (other, pinned)),
        "pageable": lambda: pageable.copy_(square),
        "step": hostadam.AdamW([square]).step,
    }}
    found = {{name: charged(work) for name, work in works.items()}}
    found["small"] = (torch.arange(5, device="cuda") * 2).tolist()
    found["memory"] = torch.cuda.mem_get_info()[1]
    print(json.dumps(found))
"""


SLOW_RAM = {"SIMULATED_GPU_RAM_GB_S": "0.5"}
SLOW_AND_SMALL = {"SIMULATED_GPU_LINK_GB_S": "8", "SIMULATED_GPU_MIB": "1024"}


@pytest.mark.parametrize(
    ("card", "settings", "flops", "memory", "link", "gib"),
    [("4090", SLOW_RAM, 140e12, 1e12, 25e9, 24), ("H100", SLOW_AND_SMALL, 650e12, 3.35e12, 8e9, 1)],
)
def test_the_timed_mode_charges_what_the_card_needs(
    pytestconfig, monkeypatch, card, settings, flops, memory, link, gib
):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    command = [pytestconfig.rootpath / "scripts/simulate", "--timed", card, sys.executable, "-c"]
    found = json.loads(subprocess.check_output([*command, textwrap.dedent(CHARGES)]))
    one_way = COPY + BYTES / link
    expected = {
        "product": [KERNEL + 2 * SIDE**3 / flops, 0, 0],
        "sum": [KERNEL + 3 * BYTES / memory, 0, 0],
        # Two products, of which the mask leaves half.
        "attention": [KERNEL + 2 * SIDE**3 / flops, 0, 0],
        "two downloads": [0, 2 * one_way, 0],
        "down and up": [0, one_way, one_way],
        "pageable": [0, COPY + BYTES / min(link, 12e9), 0],
    }
    for name, busy in expected.items():
        assert found[name]["busy"] == pytest.approx(busy, rel=1e-4, abs=1e-8), name
        assert found[name]["seconds"] >= max(busy), name
    assert found["down and up"]["bytes"] == [BYTES, BYTES]
    assert found["step"]["bytes"] == [2 * BYTES, BYTES]
    if settings is SLOW_RAM:
        assert found["step"]["seconds"] >= 0.99 * 3 * BYTES / 0.5e9
    assert (found["small"], found["memory"]) == ([0, 2, 4, 6, 8], gib << 30)


@pytest.mark.parametrize(
    ("card", "link", "message"),
    [("3090", "25", "must be 4090 or h100, but is '3090'"), ("4090", "0", "a positive number")],
)
def test_a_bad_card_or_rate_is_named(pytestconfig, monkeypatch, card, link, message):
    monkeypatch.setenv("SIMULATED_GPU_LINK_GB_S", link)
    command = [
        pytestconfig.rootpath / "scripts/simulate",
        "--timed",
        card,
        sys.executable,
        "-c",
        "",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, message in result.stderr) == (1, True)


def test_the_counts_include_torchs_own_copies(simulator):
    simulator.configure()
    torch.ones(100).cuda().clone()[:30].cpu()
    assert (simulator.counts().downloaded_bytes, simulator.counts().uploaded_bytes) == (120, 400)


def test_histc_counts_integers():
    counts = torch.histc(torch.tensor([0, 3, 3, 1], device="cuda").int(), bins=4, min=0, max=3)
    assert (counts.tolist(), counts.dtype) == ([1, 1, 0, 2], torch.int32)


def test_an_expandable_segment_gives_its_memory_back_and_runs_out():
    code = """
        import pytest, torch
        free = torch.cuda.mem_get_info()[0]
        for _ in range(2):
            tensor = torch.ones(20 << 20, device="cuda")
            assert torch.cuda.mem_get_info()[0] == free - (80 << 20)
            with pytest.raises(torch.OutOfMemoryError):
                tensor.clone()
            del tensor
            torch.cuda.empty_cache()
            assert torch.cuda.mem_get_info()[0] == free
    """
    run_python(code, PYTORCH_ALLOC_CONF="expandable_segments:True", SIMULATED_GPU_MIB="128")
