"""The race detector holds each thread to what that thread has waited for."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hostadam

pytestmark = pytest.mark.usefixtures("simulator")


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def spin_until(is_true):
    """Only the GIL passes between the threads here."""
    while not is_true():
        time.sleep(0.001)


class Update:
    """A weight with an update in the background."""

    def __init__(self):
        self.weight = torch.ones(64, device="cuda", requires_grad=True)
        self.optimizer = hostadam.AdamW([self.weight], lr=0.5, weight_decay=0, overlap=True)
        self.weight.sum().backward()
        self.optimizer.step()

    def wait(self):
        self.optimizer.synchronize()

    def read(self):
        with torch._C.DisableTorchFunction():
            self.weight.neg()


@pytest.fixture
def update(simulator):
    """The background thread has waited for its upload, and the guard makes no other do so."""
    update = Update()
    with torch._C.DisableTorchFunction():
        spin_until(lambda: simulator.peek(update.weight)[-1] < 1)
        yield update


@pytest.mark.parametrize("run", [in_a_thread, lambda work: work()], ids=["another", "main"])
def test_the_background_threads_wait_counts_for_no_other(simulator, update, run):
    run(update.read)
    assert simulator.take_race().startswith("a read by aten::neg is not ordered after a write")


class Copy:
    """The same for one of torch's streams, whose races are only counted."""

    def __init__(self, simulator):
        self._simulator, self._stream = simulator, torch.cuda.Stream()
        with self._stream:
            self._tensor = torch.ones(64, device="cuda")
        self.wait = self._stream.synchronize
        self._races = simulator.counts().other_races

    def read(self):
        self._tensor.neg()

    def has_raced(self):
        return self._simulator.counts().other_races > self._races


def through_a_flag(first, second):
    flags = []
    thread = threading.Thread(target=lambda: (spin_until(lambda: flags), second()))
    thread.start()
    flags.append(first())
    thread.join()


def through(kind, send, receive):
    def hand_over(first, second):
        channel = kind()
        thread = threading.Thread(target=lambda: (receive(channel), second()))
        thread.start()
        first()
        send(channel)
        thread.join()

    return hand_over


def through_a_pool(first, second):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        first()
        pool.submit(second).result()


def through_a_future(first, second):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(first).result()
        second()


def in_a_backward(work):
    """It has no kernel, whose stream would carry the order."""
    leaf = torch.empty(0, device="cuda", requires_grad=True)
    view = leaf.view(0)
    view.register_hook(lambda _: (threads.append(threading.get_ident()), work(), None)[-1])
    threads = []
    torch.autograd.grad(view, leaf, torch.empty_like(view))
    assert threads != [threading.get_ident()]


HAND_OVERS = {
    "start": lambda first, second: (first(), in_a_thread(second)),
    "join": lambda first, second: (in_a_thread(first), second()),
    "queue": through(queue.Queue, lambda channel: channel.put(1), queue.Queue.get),
    "event": through(threading.Event, threading.Event.set, threading.Event.wait),
    "polled event": through(threading.Event, threading.Event.set, lambda e: spin_until(e.is_set)),
    "pool": through_a_pool,
    "future": through_a_future,
    "into backward": lambda first, second: (first(), in_a_backward(second)),
    "out of backward": lambda first, second: (in_a_backward(first), second()),
}


@pytest.mark.parametrize("name", HAND_OVERS)
def test_a_wait_passes_to_a_thread_that_synchronises_with_the_waiter(simulator, name):
    copy = Copy(simulator)
    HAND_OVERS[name](copy.wait, copy.read)
    assert not copy.has_raced()


def test_a_wait_does_not_pass_with_the_gil(simulator):
    copy = Copy(simulator)
    through_a_flag(copy.wait, copy.read)
    assert copy.has_raced()


@pytest.mark.parametrize("wait", [Update.wait, lambda _: torch.cuda.synchronize()])
def test_a_thread_that_has_waited_may_read_the_weight(simulator, update, wait):
    in_a_thread(lambda: (wait(update), update.read()))
    assert simulator.take_race() is None


def test_a_weight_that_one_thread_has_waited_for_is_free_for_all(simulator, update):
    through_a_flag(update.wait, update.read)
    assert simulator.take_race() is None


def test_autograds_thread_has_not_waited_for_the_update_either(simulator, update):
    in_a_backward(update.read)
    assert simulator.take_race() is not None


def test_memory_that_the_allocator_hands_on_is_ordered(simulator):
    tensors = [torch.ones(64, device="cuda")]
    address, stream = tensors[0].data_ptr(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with stream:
        tensors[0].neg()
    races = simulator.counts().other_races

    def allocate():
        while not tensors or tensors[-1].data_ptr() != address:
            tensors.append(torch.ones(64, device="cuda"))

    through_a_flag(lambda: (stream.synchronize(), tensors.clear()), allocate)
    assert simulator.counts().other_races == races
