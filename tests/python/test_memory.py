"""How much host memory the state takes, and what fork does to it."""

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


def test_a_forked_child_holds_no_state_and_cannot_read_it():
    """It hides the GPUs, since torch's own optimizer would start CUDA, which no child can use."""
    run_python("""
        import os, signal, pytest, torch, hostadam
        from twins import Twins, memory
        twins = Twins(torch.clone, shapes=[(1 << 23,)])
        twins.train(1)
        parent = memory()

        def status_of(child):
            if os.fork() == 0:
                try:
                    child()
                    os._exit(0)
                finally:
                    os._exit(1)
            return os.waitstatus_to_exitcode(os.wait()[1])

        def is_smaller_and_refused():
            assert memory() < parent - (60 << 20)
            for use in (twins.ours.step, twins.ours.state_dict):
                with pytest.raises(RuntimeError, match="forked child does not inherit"):
                    use()

        def trains_its_own():
            torch.set_num_threads(1)
            del twins.ours
            Twins(torch.clone, shapes=[(100_000,)]).train()

        assert status_of(is_smaller_and_refused) == 0
        assert status_of(trains_its_own) == 0
        state = twins.ours.state[twins.params[0]]
        assert status_of(lambda: state["exp_avg"][5].item()) == -signal.SIGSEGV
        twins.train(1)
    """, CUDA_VISIBLE_DEVICES="")  # fmt: skip


def test_data_loader_workers_come_and_go_even_during_steps():
    run_python("""
        import threading, torch
        from twins import Twins, memory
        twins = Twins(torch.clone, shapes=[(1 << 20,)])
        twins.train(1)
        stop, steps = threading.Event(), []

        def keep_stepping():
            while not stop.is_set():
                steps.append(twins.ours.step())

        def epoch():
            assert len(list(torch.utils.data.DataLoader(range(4), num_workers=2))) == 4

        epoch()
        start = memory()
        for number in range(20):
            thread = threading.Thread(target=keep_stepping)
            stop.clear() if number == 10 else stop.set()
            thread.start()
            epoch()
            stop.set()
            thread.join()
            steps.append(twins.ours.step())
        assert memory() - start < 8 << 20
        assert len(steps) > 20
        for _ in steps:
            twins.theirs.step()
        twins.check()
    """)
