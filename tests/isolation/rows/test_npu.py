"""The NPU's own state, against a stand-in."""

import textwrap

import pytest

from tests.helpers import ROOT, script

pytestmark = pytest.mark.spawns

START = """
import os, sys, torch
from npu_stand_in import flags, module, npu, opened, options
from compiler_testing import isolated

def leaks_of(code):
    with isolated(on_leak="ignore") as scope:
        exec(code, globals())
    return [leak.name + ("" if leak.restored else " (lasts)") for leak in scope.leaks]
"""


def run(folder, source):
    return script(folder, START + textwrap.dedent(source), PYTHONPATH=ROOT / "tests" / "isolation")


def test_options_flags_graph_trees_and_the_backend_loader(tmp_path):
    (tmp_path / "load.py").write_text(
        "import torch._inductor.config as config\nfrom npu_stand_in import module\n"
        "loader = module('torch_npu._inductor', _load_backend=lambda: setattr(config, 'comprehensive_padding', False))"
    )
    source = """
        assert leaks_of("options.update(ALLOW_CONV_HF32='disable')") == ["NPU options['ALLOW_CONV_HF32']"]
        assert options == {"ALLOW_CONV_HF32": "enable"} and not npu.started
        assert leaks_of("options.update(ALLOW_MATMUL_HF32='disable')") == []
        assert leaks_of("npu.init(); options.update(jitCompileInit='disable')") == []
        assert options["ALLOW_INTERNAL_FORMAT"] == "disable"
        assert leaks_of("options.update(jitCompile='enable')") == ["NPU options['jitCompile']"]
        assert options["jitCompile"] == "disable"
        for name in ("ACL_PRECISION_MODE", "MM_BMM_ND_ENABLE"):
            assert leaks_of(f"options.update({name}='disable')") == [f"NPU options[{name!r}] (lasts)"]

        before = dict(flags)
        assert leaks_of("flags.update(deterministic_level=2)") == ["NPU deterministic level"]
        assert len(leaks_of("torch.utils.deterministic.fill_uninitialized_memory = False")) == 1
        assert leaks_of("torch.utils.deterministic.fill_uninitialized_memory = True") == []
        assert flags == before

        resets = []
        module("torch_npu.npu._graph_tree", reset_npugraph_trees=lambda: resets.append(1))
        assert leaks_of("resets.clear()") == [] and resets

        assert leaks_of("import load; load.loader._load_backend()") == []
        assert not torch._inductor.config.comprehensive_padding and load.loader._load_backend.__name__ == "<lambda>"
    """
    run(tmp_path, source)


def test_seeds_given_before_the_start_and_cards_that_stay_closed(tmp_path):
    source = """
        npu.manual_seed_all(7)
        torch.cuda.manual_seed_all(7)
        assert leaks_of("npu.manual_seed_all(99); torch.cuda.manual_seed_all(99)") == [] and not npu.started
        assert len(npu._queued_calls) == 1

        draws = []
        for _ in range(2):
            assert leaks_of("npu.set_device(1); draws.append(npu.draw())") == ["current npu device"]
        assert leaks_of("npu.set_stream('side1')") == ["current npu device", "current stream of npu:1"]
        assert (draws, opened, npu.device, npu.streams[1]) == ([8, 8], {1}, 0, "default1")
    """
    run(tmp_path, source)


def test_device_with_no_default_stream_and_the_attention_order_of_an_xpu(tmp_path):
    source = """
        main, side = (torch.Stream(stream_id=n, device_index=0, device_type=12) for n in (0, 1))
        del type(npu).__base__.default_stream
        npu.streams = {0: main, 1: main}
        type(npu).set_stream = lambda self, stream: self.streams.update({0: stream})
        assert leaks_of("npu.init()") == []
        assert leaks_of("npu.set_stream(side)") == ["current stream of npu:0"] and npu.streams[0] is main

        first = int(torch._C._SDPBackend.OVERRIDEABLE)
        order = [first, *(int(kind) for kind in torch._C._get_sdp_priority_order() if int(kind) != first)]
        assert leaks_of("torch._C._set_sdp_priority_order(order)") == ["SDPA priority order"]
        started = []
        torch.xpu.is_initialized = lambda: bool(started)
        assert leaks_of("started.append(True); torch._C._set_sdp_priority_order(order)") == []
        assert int(torch._C._get_sdp_priority_order()[0]) == first
    """
    run(tmp_path, source)
