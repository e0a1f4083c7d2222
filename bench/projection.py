"""PROJECTS the plain step's time for large bf16 models, as `hostadam plan` does.

It measures nothing.
"""

import harness  # isort: skip

from hostadam._cli import models, sizing

MODELS = {"7B": 7, "13B": 13, "70B": 70}
# Each has the host's bandwidth, the number of GPUs and each link's bandwidth, in GB/s.
MACHINES = {
    "Desktop: 60 GB/s, one PCIe 4 link": (60, 1, 25),
    "Server: 200 GB/s, four PCIe 4 links": (200, 4, 25),
    "Server: 600 GB/s, eight PCIe 5 links": (600, 8, 50),
}


def seconds(billions: int, state_dtype: str, host: float, gpus: int, link: float) -> float:
    model = models.of_size(billions * 10**9, "bfloat16")
    job = sizing.Job(model, gpus, False, host * 1e9, link * 1e9)
    return sizing.with_hostadam(job, sizing.Choice("fsdp", state_dtype=state_dtype)).update_seconds


if __name__ == "__main__":
    rows = [
        [name, state, *(f"{seconds(size, state, *machine):.2g}" for size in MODELS.values())]
        for name, machine in MACHINES.items()
        for state in ("float32", "bfloat16")
    ]
    harness.print_table(["Projected seconds", "State", *MODELS], rows)
