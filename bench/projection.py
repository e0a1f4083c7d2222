"""PROJECTS the plain step's time for large bf16 models. It measures nothing."""

import harness

MODELS = {"7B": 7e9, "13B": 13e9, "70B": 70e9}
# Host bandwidth, and the GPU links' in each direction together, in GB/s.
MACHINES = {
    "Desktop: 60 GB/s, one PCIe 4 link": (60, 25),
    "Server: 200 GB/s, four PCIe 4 links": (200, 100),
    "Server: 600 GB/s, eight PCIe 5 links": (600, 400),
}
# The update's own bytes a parameter, and the 6 that the copies to and from the ring add.
HOST_BYTES = {"float32": 26 + 6, "bfloat16": 18 + 6}
DOWNLOADED_BYTES = 4


def seconds(params: float, host_bytes: int, host_gb_per_s: float, link_gb_per_s: float) -> float:
    return params / 1e9 * max(host_bytes / host_gb_per_s, DOWNLOADED_BYTES / link_gb_per_s)


if __name__ == "__main__":
    rows = [
        [machine, state, *(f"{seconds(n, host_bytes, *rates):.2g}" for n in MODELS.values())]
        for machine, rates in MACHINES.items()
        for state, host_bytes in HOST_BYTES.items()
    ]
    harness.print_table(["Projected seconds", "State", *MODELS], rows)
