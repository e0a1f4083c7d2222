"""Says why a job has died for lack of GPU memory, and what would make it fit.

All of it happens as Python exits, so a job that is well or that catches the error pays nothing.
"""

import atexit
import contextlib
import gc
import os
import socket
import sys
import textwrap
import traceback
from collections.abc import Callable

import torch

from hostadam._advice import card, causes
from hostadam._advice.sizes import size
from hostadam._advice.wreck import Wreck

_WIDTH = 100
_NO_CONTEXT = (
    "hostadam: CUDA ran out of memory before this process had put a tensor on the GPU, so other "
    "processes have probably filled it. `nvidia-smi` lists them."
)


def _chain(error: BaseException | None) -> list[BaseException]:
    """Returns the error and those that it stands for. It stands for one that was merely being
    handled only if it repeats that one's text."""
    found: list[BaseException] = []
    while error is not None and not any(error is known for known in found):
        found.append(error)
        handled = error.__context__
        error = error.__cause__ or (handled if str(handled) in str(error) else None)
    return found


def _summary(wreck: Wreck) -> str:
    gpu = wreck.card
    room = f"It has {size(gpu.total)}"
    if gpu.allowed < gpu.total:
        room += f", of which set_per_process_memory_fraction allows {size(gpu.allowed)}"
    parts = {
        "weights": wreck.resident_weight_bytes,
        "gradients": wreck.gradient_bytes,
        "optimizer state": wreck.state_bytes,
        "other tensors": wreck.other_bytes,
    }
    held = [f"{size(n)} of {name}" for name, n in parts.items() if n > gpu.room / 200]
    listed = " and ".join(filter(None, [", ".join(held[:-1]), *held[-1:]])) or "next to nothing"
    asked = f", and asked for {size(gpu.requested)} more" if gpu.requested else ""
    return (
        f"hostadam: GPU {gpu.number} ran out of memory{wreck.stage.value}. {room}. "
        f"The job held {listed}{asked}."
    )


def _wrapped(text: str, first: str = "", rest: str = "") -> str:
    """A setting stays in one piece, so that it can be copied."""
    pieces = text.split("`")
    pieces[1::2] = [setting.replace(" ", "\0") for setting in pieces[1::2]]
    wrapper = textwrap.TextWrapper(
        _WIDTH, first, rest, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.fill("`".join(pieces)).replace("\0", " ")


def explain(error: BaseException | None) -> str | None:
    """Returns the message for this error, or None if it is about something else."""
    chain = _chain(error)
    failures = [one for one in chain if isinstance(one, torch.OutOfMemoryError)]
    if not failures:
        is_the_drivers = any("CUDA error: out of memory" in str(one) for one in chain)
        return _wrapped(_NO_CONTEXT) if is_the_drivers and not card.is_in_use() else None
    if (gpu := card.at_the_failure(str(failures[-1]))) is None:
        return None
    frames = [frame for one in chain for frame, _ in traceback.walk_tb(one.__traceback__)]
    wreck = Wreck(gpu, frames)
    remedies = (_wrapped(cause.text, "  - ", "    ") for cause in causes.find(wreck))
    return "\n".join([_wrapped(_summary(wreck)), *remedies])


def _is_the_first_rank_to_fail() -> bool:
    """Any rank may be the only one to fail. The first on a machine takes a name that has no file,
    and holds it until its process ends."""
    if int(os.environ.get("WORLD_SIZE") or 1) == 1:
        return True
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as claim:
        try:
            claim.bind(f"\0hostadam-out-of-memory-{os.environ.get('MASTER_PORT')}")
        except OSError:
            return False
        claim.detach()
    return True


def _explain_the_last_error(on_message: Callable[[], object]) -> None:
    # An interactive session has gone on after its last error.
    if (error := getattr(sys, "last_value", None)) is None or hasattr(sys, "ps1"):
        return
    # A job that has frozen its heap would hide its model from the search.
    gc.unfreeze()
    # A second traceback would only hide the job's own.
    with contextlib.suppress(Exception):
        if (message := explain(error)) and _is_the_first_rank_to_fail():
            sys.stderr.write(f"\n{message}\n")
            sys.stderr.flush()
            on_message()


def explain_at_exit(on_message: Callable[[], object]) -> None:
    """`on_message` is called after the message, so that no other has to follow it."""
    atexit.register(_explain_the_last_error, on_message)
