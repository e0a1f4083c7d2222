"""torch's ZeroRedundancyOptimizer."""

from types import ModuleType
from typing import Any

from hostadam._integrations.patching import Function, around, ours


def patch(module: ModuleType) -> None:
    @around(module.ZeroRedundancyOptimizer, "_init_local_optimizer")
    def clip_across_partitions(build: Function, self: Any) -> None:
        build(self)
        if inner := ours(self.optim):
            inner._runtime.grad_norm_group = self.process_group

    @around(module.ZeroRedundancyOptimizer, "load_state_dict")
    def load_on_the_host(load: Function, self: Any, state_dict: dict[str, Any]) -> None:
        """The original puts each state on its parameter's device, twice."""
        inner = ours(getattr(self, "optim", None))
        if inner is None:
            load(self, state_dict)
            return
        load(self, {**state_dict, "state": {}})
        groups = [
            {**group, "params": [self._param_to_index[p] for p in group["params"]]}
            for group in inner.param_groups
        ]
        mine = {index for group in groups for index in group["params"]}
        state = {index: entry for index, entry in state_dict["state"].items() if index in mine}
        inner.load_state_dict({"state": state, "param_groups": groups})
