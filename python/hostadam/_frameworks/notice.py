"""Lets `hostadam run` say at its end that it has taken nothing over.

The command's outermost Python process listens on a socket that has no file, and any process that
takes an optimizer over sends it a byte. Every Python process of the command loads this file at its
start, so it imports little.
"""

import _socket
import atexit
import os
import sys

# The first holds the command's process id, and the second that of the process which listens.
# DeepSpeed's launcher may reach even its own machine by ssh, and passes on what begins with PYTHON.
COMMAND, _LISTENER = "HOSTADAM_RUN_COMMAND", "PYTHON_HOSTADAM_LISTENER"
# It names no cause, since the listener cannot see how the other processes started or ended.
_TEXT = (
    "hostadam run: Python has ended, and no optimizer was taken over in it or in the processes "
    "that it started on this machine."
)


def _new_socket() -> "_socket.socket":
    end = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    end.setblocking(False)
    return end


def withdraw() -> None:
    if listener := os.environ.get(_LISTENER):
        end = _new_socket()
        try:
            end.sendto(b"1", f"\0hostadam-run-{listener}")
        except OSError:  # The listener has ended, or has heard it often enough.
            pass
        finally:
            end.close()


def begin_a_command() -> None:
    """If this is itself a part of a command under `hostadam run`, the new one speaks for both."""
    withdraw()
    os.environ.pop(_LISTENER, None)
    os.environ[COMMAND] = str(os.getpid())


def listen() -> None:
    process = str(os.getpid())
    # After an exec the process has the same id, and has lost its socket.
    if os.environ.get(_LISTENER, process).partition("-")[0] != process:
        return
    os.environ[_LISTENER] = name = f"{process}-{os.urandom(8).hex()}"
    end = _new_socket()
    end.bind(f"\0hostadam-run-{name}")

    @atexit.register
    def print_unless_withdrawn() -> None:
        # A shell script may run Python for other things, and a crash explains itself.
        is_the_job = os.environ.get(COMMAND) == process or "torch" in sys.modules
        try:
            if is_the_job and str(os.getpid()) == process and not hasattr(sys, "last_value"):
                end.recv(1)
        except BlockingIOError:
            print(_TEXT, file=sys.stderr)
        finally:
            end.close()
