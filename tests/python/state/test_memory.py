"""How much host memory the state takes."""

import pytest

from twins import run_python


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 10), ("float32", 8), ("float16", 12)])
def test_bytes_per_parameter_stay_flat_and_are_returned(dtype, size):
    run_python(f"""
        import torch, hostadam
        from twins import memory
        params = [torch.ones(n, dtype=torch.{dtype}) for n in [1 << 23, *[100_001] * 100]]
        for p in params:
            p.grad = torch.ones_like(p)
        frozen = torch.ones(1 << 24)
        optimizer = hostadam.AdamW([*params, frozen])
        expected, slack = {size} * sum(p.numel() for p in params), 8 << 20
        start = memory()
        optimizer.step()
        first = memory()
        assert expected - slack < first - start < expected + slack, first - start
        for _ in range(99):
            optimizer.step()
        assert memory() - first < 1 << 20
        del optimizer
        assert memory() - start < slack
    """)
