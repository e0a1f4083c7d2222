"""Every patch applies to the releases that are tested, and one that cannot does no harm."""

import importlib
import inspect
import sys
import threading
import types

import pytest
import torch

import hostadam
from hostadam import _features
from hostadam._features import Feature
from hostadam._frameworks import patching, table
from overlapped import Pair, batches
from twins import run_python


def test_every_patch_applies():
    table.switch(set(Feature))
    # apex needs a CUDA compiler, so test_takeover.py has an imitation of it.
    patches = [patch for patch in table.PATCHES if not patch.module.startswith("apex.")]
    for patch in patches:
        importlib.import_module(patch.module)
    assert [(p.module, p.target) for p in patches if p.status is not table.Status.APPLIED] == []


def test_every_wrapper_takes_arguments_that_it_does_not_know():
    installers = [patch._install for patch in table.PATCHES]
    wrappers = [each.keywords["wrapper"] for each in installers if hasattr(each, "keywords")]
    assert len(wrappers) > 40
    for wrapper in wrappers:
        kinds = {p.kind.name for p in inspect.signature(wrapper).parameters.values()}
        assert kinds >= {"VAR_POSITIONAL", "VAR_KEYWORD"}, wrapper


def test_a_row_is_applied_only_while_its_feature_is_on():
    run_python("""
        import sys, torch
        from torch.utils._foreach_utils import _foreach_supported_types as foreach_types

        def targets():
            graph, ddp = torch.cuda.CUDAGraph, torch.nn.parallel.DistributedDataParallel
            return {
                "takeover": torch.optim.Adam.__init__,
                "offload": (graph.capture_begin, ddp._ddp_init_helper, len(foreach_types)),
                "overlap": (graph.replay, torch.nn.Parameter.__new__),
            }

        def patched():
            return {name for name, now in targets().items() if now != originals[name]}

        import torch._dynamo
        originals = targets()
        import hostadam
        from hostadam._frameworks.table import PATCHES, Feature, Status
        assert not {"accelerate", "deepspeed", "lightning", "transformers"} & sys.modules.keys()
        optimizer = hostadam.AdamW([torch.ones(1)], offload_gradients=False)
        assert patched() == set()
        hostadam.enable()
        taken = torch.optim.AdamW([torch.ones(1)])
        assert patched() == {"takeover", "offload"}
        optimizer.overlap()
        hostadam.disable()
        assert patched() == {"offload", "overlap"}
        optimizer.overlap(None)
        assert patched() == {"offload"}
        del optimizer, taken
        hostadam.disable()
        assert patched() == set()
        assert all(p.status is Status.WAITING for p in PATCHES if p.feature is not Feature.NAMES)
    """)


@pytest.fixture
def framework(monkeypatch, tmp_path):
    """A package that has not been imported, and an empty table."""
    (tmp_path / "changed").mkdir()
    (tmp_path / "changed/__init__.py").write_text("def present(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(table, "PATCHES", [])
    monkeypatch.setattr(table, "_on", {Feature.NAMES})
    monkeypatch.setattr(_features, "unavailable", set())
    yield tmp_path / "changed/__init__.py"
    del sys.modules["changed"]


@pytest.mark.usefixtures("framework")
def test_a_missing_target_or_a_failing_patch_breaks_no_import_and_is_reported_once(caplog):
    for module, target in (("changed", "present"), ("changed", "Gone.f"), ("changed.gone", "f")):
        table.wraps(module, target, "to count", Feature.NAMES)(lambda original: original() + 1)
    table.extends("changed", "present", "to fail", Feature.NAMES)(lambda _: {}["key"])
    assert importlib.import_module("changed").present() == 2
    assert not caplog.text
    for _ in range(2):
        hostadam.AdamW([torch.ones(1)])
    assert caplog.messages == [
        "hostadam: this release has no changed.Gone.f, which hostadam patches to count",
        "hostadam: this release has no changed.gone.f, which hostadam patches to count",
        "hostadam: KeyError('key') came from changing changed.present, which hostadam patches "
        "to fail",
    ]


@pytest.mark.usefixtures("framework")
@pytest.mark.parametrize("feature", [Feature.OVERLAP, Feature.OFFLOAD])
def test_a_renamed_target_turns_its_feature_off_in_the_middle_of_a_run(caplog, feature):
    table.wraps("changed", "gone", "to wait", feature, needed_for=feature)(print)
    pair = Pair(lambda model: model)
    pair.train(batches(2))
    importlib.import_module("changed")
    assert caplog.text.count(f"so {feature.value} is off") == 1
    pair.train(batches(2), lambda *_: None)
    is_offloaded = pair.model.gain.grad.__class__ is not torch.Tensor
    is_guarded = torch._C._len_torch_function_stack() > 0
    assert (is_offloaded, is_guarded) == (feature is Feature.OVERLAP, feature is Feature.OFFLOAD)
    pair.check()


@pytest.mark.usefixtures("framework")
def test_removal_keeps_what_another_library_has_put_on_top():
    table.wraps("changed", "present", "to count", Feature.TAKEOVER)(lambda count: count() + 1)
    hostadam.enable()
    ours = (module := importlib.import_module("changed")).present
    module.present = lambda: 10 * ours()
    assert module.present() == 20
    hostadam.disable()
    assert module.present() == 10


def test_a_module_is_patched_even_if_it_is_the_one_that_brings_in_hostadam(framework):
    """Under `hostadam run`, that is whichever module is the first to import torch."""
    framework.write_text(
        "from hostadam._frameworks import table\n"
        "table.wraps(__name__, 'count', 'to count', table.Feature.NAMES)(lambda f: f() + 1)\n"
        "def count(): return 1\n"
    )
    assert importlib.import_module("changed").count() == 2


def test_a_temporary_wrapper_is_not_seen_by_other_threads():
    module, seen = types.SimpleNamespace(load=lambda: "original"), []
    with patching.wrapped(module, "load", lambda _: "wrapped"):
        thread = threading.Thread(target=lambda: seen.append(module.load()))
        thread.start()
        thread.join()
        seen.append(module.load())
    assert [*seen, module.load()] == ["original", "wrapped", "original"]
