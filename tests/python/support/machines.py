"""Made-up /proc and /sys trees."""

import os

from hostadam._host import cores, system

MIB = 1 << 20
LAUNCHER_VARIABLES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "WORLD_SIZE", "LOCAL_RANK", "SLURM_LOCALID")


class Machine:
    def __init__(self, root, monkeypatch):
        self.root, self.patch = root, monkeypatch
        monkeypatch.setattr(system, "ROOT", root)
        for name in LAUNCHER_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        self.write({"proc/meminfo": "MemAvailable:   999999999 kB"})

    def write(self, files, folder=""):
        for name, text in files.items():
            path = self.root / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    def join_cgroup(self, version, path, mounted="/"):
        """Both versions are mounted at /cg."""
        kind, controllers = ("cgroup2", "") if version == 2 else ("cgroup", "cpu,cpuset,memory")
        mount = f"3 2 0:1 {mounted} /cg rw shared:4 - {kind} none rw,{controllers}"
        self.write(
            {
                "proc/self/cgroup": f"0:{controllers}:{path}",
                "proc/self/mountinfo": mount,
            }
        )

    def cpus(self, count, usable=None, nodes=()):
        self.write({"sys/devices/system/cpu/online": f"0-{count - 1}"})
        self.patch.setattr(os, "sched_getaffinity", lambda _: set(usable or range(count)))
        lists = {f"node{n}/cpulist": ",".join(map(str, cpus)) for n, cpus in enumerate(nodes)}
        self.write({"online": f"0-{max(len(nodes) - 1, 0)}", **lists}, "sys/devices/system/node")

    def rank(self, index, count, gpu_nodes=()):
        self.patch.setenv("LOCAL_WORLD_SIZE", str(count))
        self.patch.setenv("LOCAL_RANK", str(index))
        self.patch.setattr(
            cores, "gpu_nodes", lambda: (list(gpu_nodes), index % max(len(gpu_nodes), 1))
        )
