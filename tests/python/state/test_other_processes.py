"""Another process gets the right bytes or a Python exception, and takes nothing from this one.

The GPUs are hidden, since torch's own optimizer would start CUDA, which no child can use.
"""

import textwrap

from twins import run_python

PRELUDE = """
    import copy, io, os, threading, pytest, torch, hostadam
    from twins import Twins, assert_same_bits, memory, through_a_file

    def succeeds_in_a_child(child):
        if os.fork() == 0:
            try:
                torch.set_num_threads(1)
                child()
                os._exit(0)
            finally:
                os._exit(1)
        return os.wait()[1] == 0
"""


def run(code):
    run_python(textwrap.dedent(PRELUDE) + textwrap.dedent(code), CUDA_VISIBLE_DEVICES="")


def test_a_forked_child_has_the_state_only_while_a_state_dict_is_alive():
    run("""
        twins = Twins(torch.clone, torch.bfloat16, shapes=[(1 << 23,), (3,)])
        twins.train(1)
        state = twins.ours.state[twins.params[0]]
        view = state["exp_avg"][5:]

        def is_smaller_and_refused():
            assert memory() < parent - (70 << 20)
            uses = twins.ours.step, twins.ours.state_dict, view.sum, state["remainder"].tolist
            for use in (*uses, lambda: torch.save(state, io.BytesIO())):
                with pytest.raises(RuntimeError, match="forked child does not inherit"):
                    use()

        def trains_its_own():
            del twins.ours
            Twins(torch.clone, shapes=[(100_000,)]).train()
            assert succeeds_in_a_child(lambda: None)

        parent = memory()
        assert succeeds_in_a_child(is_smaller_and_refused)
        assert succeeds_in_a_child(trains_its_own)

        saved = twins.ours.state_dict()["state"]
        expected = copy.deepcopy(saved)
        assert succeeds_in_a_child(lambda: assert_same_bits(through_a_file(saved), expected))
        one_view = saved[0]["exp_avg"][5:].numpy()
        del saved
        assert succeeds_in_a_child(lambda: one_view.sum())
        del one_view
        parent = memory()
        assert succeeds_in_a_child(is_smaller_and_refused)
        twins.train(1)
    """)


def test_data_loader_workers_inherit_nothing_beside_a_state_dict_and_may_start_during_steps():
    run("""
        twins = Twins(torch.clone, shapes=[(1 << 22,)])
        twins.train(1)
        saved = twins.ours.state_dict()
        stop, steps = threading.Event(), []

        def keep_stepping():
            while not stop.wait(0.01):
                steps.append(twins.ours.step())

        def in_a_worker(_):
            with pytest.raises(RuntimeError, match="forked child does not inherit"):
                saved["state"][0]["exp_avg"].sum()
            return memory()

        def epoch():
            loader = torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=in_a_worker)
            assert [held < memory() - (24 << 20) for held in loader] == [True] * 4

        epoch()
        start = memory()
        for number in range(10):
            thread = threading.Thread(target=keep_stepping)
            stop.clear() if number == 5 else stop.set()
            thread.start()
            epoch()
            stop.set()
            thread.join()
            steps.append(twins.ours.step())
        assert memory() - start < 8 << 20
        assert len(steps) > 10
        for _ in steps:
            twins.theirs.step()
        twins.check()
    """)


def test_sending_the_state_to_another_process_leaves_the_steps_alone():
    run("""
        import multiprocessing
        twins = Twins(torch.clone, shapes=[(1 << 22,), (5,)])
        twins.train(1)
        # One moment is the user's own tensor, which the step updates in place.
        state = twins.ours.state[twins.params[0]]
        state["exp_avg"] = state["exp_avg"].clone()
        addresses = [value.data_ptr() for value in state.values()]
        queue = multiprocessing.get_context("fork").Queue()
        queue.put(twins.ours.state_dict())
        for _ in range(10):
            twins.ours.step()
        queue.get()
        for _ in range(10):
            twins.theirs.step()
        # A whole optimizer takes its weights along, which torch moves, so no step runs meanwhile.
        queue.put(twins.ours)
        assert_same_bits(queue.get().state_dict()["state"], twins.ours.state_dict()["state"])
        assert [value.data_ptr() for value in state.values()] == addresses
        twins.check()
    """)
