"""What a framework asks of the optimizer that it drives."""

from typing import NamedTuple

from hostadam._config import Config
from hostadam._options import Group, Precision


class Profile(NamedTuple):
    """A framework's demands, which the optimizer enforces at every step and keeps in a pickle."""

    # Each `step` entry is an int, not a tensor.
    int_steps: bool = False
    # The framework keeps views of the state that it loads, so that state is used where it is.
    keeps_views: bool = False
    # Each pair has a feature and the reason why it cannot be used. The features are the values of
    # `state_dtype`, and the names of options that must keep their defaults.
    refusals: tuple[tuple[str, str], ...] = ()

    def allows(self, feature: str) -> bool:
        return feature not in dict(self.refusals)

    def check(self, config: Config, groups: list[Group]) -> None:
        """Raises ValueError if the options or a group use a feature that is refused."""
        used = {"overlap"} if config.overlap or config.offloads_gradients else set()
        used.update(config.changes("max_grad_norm", "gpu_state_bytes"))
        for state_dtype, weight_bits in map(Precision.of, groups):
            used.update([state_dtype, *["weight_bits"] * (weight_bits != 32)])
        for feature, reason in self.refusals:
            if feature in used:
                raise ValueError(f"hostadam: {reason}")
