"""Recognises the DeepSpeed methods that hostadam's ZeRO step relies on, by their syntax trees.

releases.json lists the bodies that have been checked. scripts/check_deepspeed.py adds to it.
"""

import ast
import functools
import hashlib
import inspect
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

RECORD = Path(__file__).with_name("releases.json")
STAGE_1_AND_2, STAGE_3 = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"
ONE_PASS, SMALL_BUFFERS, WHOLE_SUMS = "one pass", "small buffers", "whole sums"


class Reliance(NamedTuple):
    """The methods that a feature relies on. Those that use one of its buffers count too, so that a
    new one is noticed. Each entry of `buffers` holds attributes that a method must all mention."""

    methods: str
    buffers: tuple[str, ...] = ()


RELIANCES = {
    (STAGE_1_AND_2, ONE_PASS): Reliance(
        "step _optimizer_step unscale_and_clip_grads reset_cpu_buffers get_bit16_param_group"
    ),
    (STAGE_1_AND_2, SMALL_BUFFERS): Reliance(
        "initialize_optimizer_states copy_grads_in_partition",
        (
            "single_partition_of_fp32_groups grad",
            "master_weights_and_grads_dtype",
            "low_precision_master_weights_and_grads",
            "param_buffer_of_bit16_for_cpu_offload_groups",
            "temp_grad_buffer_for_cpu_offload",
        ),
    ),
    (STAGE_1_AND_2, WHOLE_SUMS): Reliance("async_accumulate_grad_in_cpu_via_gpu"),
    (STAGE_3, ONE_PASS): Reliance(
        "step _optimizer_step unscale_and_clip_grads _reassign_or_swap_out_partitioned_parameters",
        ("deepspeed_adam_offload", "_params_with_grad_partition"),
    ),
    (STAGE_3, SMALL_BUFFERS): Reliance(
        "_setup_for_real_optimizer initialize_optimizer_states set_grad_positions",
        (
            "fp32_partitioned_groups_flat grad",
            "master_weights_and_grads_dtype",
            "__param_id_to_grad_partition",
        ),
    ),
}
# What these conditions are wherever the features apply. The other branch may hold anything.
_CONDITIONS = {
    "self.cpu_offload": True,
    "self.offload_optimizer": True,
    "not self.cpu_offload": False,
    "not self.offload_optimizer": False,
    "self.swap_optimizer": False,
    "self.zenflow": False,
    "self.torch_autocast_gradscaler": False,
}
_REPORTS = ("logger.", "print_rank_0(", "see_memory_usage(", "self.timers")
_IGNORED_FIELDS = {"annotation", "returns", "type_comment", "kind", "ctx", "msg"}


def _tokens(node: Any) -> list[str]:
    """What a syntax tree does, without docstrings, annotations, messages and logging. Unlike
    `ast.dump`, it is the same on every Python."""
    if isinstance(node, list):
        return [token for item in node for token in _tokens(item)]
    if not isinstance(node, ast.AST):
        return [repr(node)]
    if isinstance(node, ast.Expr) and (
        isinstance(node.value, ast.Constant) or ast.unparse(node).startswith(_REPORTS)
    ):
        return []
    if isinstance(node, ast.If) and (holds := _CONDITIONS.get(ast.unparse(node.test))) is not None:
        return _tokens(node.body if holds else node.orelse)
    if isinstance(node, ast.JoinedStr):
        return ["f-string"]
    tokens = [type(node).__name__]
    for name, value in ast.iter_fields(node):
        if name not in _IGNORED_FIELDS and value is not None and (inner := _tokens(value)):
            tokens += [name, "(", *inner, ")"]
    return tokens


@functools.cache
def _methods(source: str, class_name: str) -> dict[str, list[str]]:
    return {
        method.name: _tokens(method)
        for node in ast.parse(source).body
        if isinstance(node, ast.ClassDef) and node.name == class_name
        for method in node.body
        # The constructor, which changes in nearly every release, only creates the buffers.
        if isinstance(method, ast.FunctionDef) and method.name != "__init__"
    }


def fingerprints(source: str, class_name: str, feature: str) -> dict[str, str]:
    """A hash of each method that the feature relies on, from the source of the class's module."""
    methods, reliance = _methods(source, class_name), RELIANCES[class_name, feature]
    buffers = [set(map(repr, names.split())) for names in reliance.buffers]
    users = (name for name, tokens in methods.items() if any(b <= set(tokens) for b in buffers))
    return {
        name: hashlib.sha256(" ".join(methods.get(name, [])).encode()).hexdigest()[:12]
        for name in sorted({*reliance.methods.split(), *users})
    }


@functools.cache
def record() -> Mapping[str, Any]:
    """For each feature, the checked "releases", and for each class its methods' fingerprints."""
    return dict(json.loads(RECORD.read_text()))


def advice(release: str) -> str:
    """Says what a user of this release misses, without importing DeepSpeed."""
    one_pass, small = (record()[feature]["releases"] for feature in (ONE_PASS, SMALL_BUFFERS))
    if release.partition("+")[0] in small:
        return ""
    if release.partition("+")[0] in one_pass:
        return f"From {small[0]} on, ZeRO offload takes 4 to 6 fewer host bytes a parameter."
    return (
        f"hostadam was checked with {one_pass[0]} to {one_pass[-1]}. Each engine logs whether it "
        "steps in one pass."
    )


def _is_replaced(zero_class: type, name: str) -> bool:
    """Whether another library has put its own function in the place of DeepSpeed's."""
    method = inspect.getattr_static(zero_class, name)
    module = getattr(getattr(method, "__func__", method), "__globals__", {}).get("__name__", "")
    return module.partition(".")[0] not in ("deepspeed", "torch")


def why_unknown(zero_class: type, feature: str) -> str | None:
    """None if the feature can rely on this ZeRO optimizer class."""
    name = zero_class.__name__
    if (name, feature) not in RELIANCES:
        return f"{name} is not one of ZeRO's two optimizers"
    release = f"DeepSpeed {sys.modules['deepspeed'].__version__}"
    try:
        source = inspect.getsource(sys.modules[zero_class.__module__])
        found = fingerprints(source, name, feature)
    except (OSError, TypeError, SyntaxError):
        return f"the source of {release} cannot be read"
    known = record()[feature][name]
    for method, fingerprint in found.items():
        if fingerprint not in known.get(method, ()):
            return f"{method} of {release} is not known"
        if _is_replaced(zero_class, method.replace("__", f"_{name}__", method[:2] == "__")):
            return f"another library has replaced DeepSpeed's {method}"
    return None
