import pytest
import torch

from compiler_testing import record_compiles


def targets(graph):
    return {str(node.target) for node in graph.graph.nodes}


def step(backend, requires_grad=True):
    torch._dynamo.reset()
    with record_compiles() as record:
        output = torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(4, requires_grad=requires_grad))
        if requires_grad:
            output.sum().backward()
    return record


@pytest.mark.parametrize(
    "backend, requires_grad, count", [("eager", True, 0), ("aot_eager", False, 1), ("aot_eager", True, 2)]
)
def test_aot_graphs(backend, requires_grad, count):
    record = step(backend, requires_grad)
    assert (len(record.aot_graphs), record.generated_code) == (count, [])
    assert all(
        name in targets(graph)
        for name, graph in zip(["aten.sin.default", "aten.cos.default"], record.aot_graphs, strict=False)
    )


def test_inductor_gives_the_same_from_its_cache():
    for hits in (0, 1):
        record = step("inductor")
        assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == hits
        forward, backward = record.aot_graphs
        assert "aten.sin.default" in targets(forward) and "aten.cos.default" in targets(backward)
        assert ["cos" in code for code in record.generated_code] == [False, True]
