"""What a framework asks of the optimizer that it drives."""

from typing import NamedTuple

from hostadam._options import Group, Precision


class Profile(NamedTuple):
    """The optimizer keeps its profile when it is pickled, and enforces it at every step."""

    # Each `step` entry is an int, not a tensor.
    int_steps: bool = False
    # The framework keeps views of the state that it loads, so that state is used where it is.
    keeps_views: bool = False
    # Each pair has a feature and the reason why it cannot be used. The features are the values of
    # `state_dtype`, "weight_bits" (other than 32), "max_grad_norm" and "overlap".
    refusals: tuple[tuple[str, str], ...] = ()

    def allows(self, feature: str) -> bool:
        return feature not in dict(self.refusals)

    def check(self, feature: str) -> None:
        if not self.allows(feature):
            raise ValueError(f"hostadam: {dict(self.refusals)[feature]}")

    def check_group(self, group: Group) -> None:
        if self.refusals:
            state_dtype, weight_bits = Precision.of(group)
            self.check(state_dtype)
            if weight_bits != 32:
                self.check("weight_bits")
