"""Every patch applies to the releases that are tested, and one that cannot is reported."""

import importlib
import sys
import threading
import types

import pytest
import torch

import hostadam
from hostadam._frameworks import patching, table
from twins import run_python


@pytest.mark.frameworks
def test_every_patch_applies():
    table.apply_all()
    # apex needs a CUDA compiler, so test_takeover.py has an imitation of it.
    patches = [patch for patch in table.PATCHES if not patch.module.startswith("apex.")]
    for patch in patches:
        importlib.import_module(patch.module)
    assert {patch.status for patch in patches} == {table.Status.APPLIED}


def test_only_what_must_is_patched_before_the_first_optimizer():
    run_python("""
        import sys, torch, hostadam
        from hostadam._frameworks.table import PATCHES, Status, When
        assert not {"accelerate", "deepspeed", "lightning", "transformers"} & sys.modules.keys()
        replay = torch.cuda.CUDAGraph.replay
        assert all(p.status is Status.WAITING for p in PATCHES if p.when is not When.IMPORT)
        hostadam.AdamW([torch.ones(1)])
        assert torch.cuda.CUDAGraph.replay.__wrapped__ is replay
    """)


def test_a_missing_target_breaks_no_import_and_is_reported_once(monkeypatch, tmp_path, caplog):
    (tmp_path / "changed_framework.py").write_text("def present(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(table, "PATCHES", [])
    monkeypatch.setattr(table, "_reached", {table.When.IMPORT})
    for target in ("present", "Gone.method"):
        row = table.wraps("changed_framework", target, "to count", table.When.IMPORT)
        row(lambda original: original() + 1)
    assert importlib.import_module("changed_framework").present() == 2
    del sys.modules["changed_framework"]
    assert not caplog.text
    for _ in range(2):
        hostadam.AdamW([torch.ones(1)])
    assert caplog.messages == [
        "hostadam: this release has no changed_framework.Gone.method, which hostadam "
        "patches to count"
    ]


def test_a_module_is_patched_even_if_it_is_the_one_that_brings_in_hostadam(monkeypatch, tmp_path):
    """Under `hostadam run`, that is whichever module is the first to import torch."""
    (tmp_path / "early_framework.py").write_text(
        "from hostadam._frameworks import table\n"
        "table.wraps(__name__, 'count', 'to count', table.When.IMPORT)(lambda count: count() + 1)\n"
        "def count(): return 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(table, "PATCHES", [])
    assert importlib.import_module("early_framework").count() == 2
    del sys.modules["early_framework"]


def test_a_temporary_wrapper_is_not_seen_by_other_threads():
    module, seen = types.SimpleNamespace(load=lambda: "original"), []
    with patching.wrapped(module, "load", lambda _: "wrapped"):
        thread = threading.Thread(target=lambda: seen.append(module.load()))
        thread.start()
        thread.join()
        seen.append(module.load())
    assert [*seen, module.load()] == ["original", "wrapped", "original"]
