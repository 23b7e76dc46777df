"""Faults that are planted in a backend: whether each is traced to its site, and how long the search takes."""

import linecache
import time

import torch
import transformers
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from compiler_testing import ParityError, assert_matches_eager

aten = torch.ops.aten
SIZES = {"vocab_size": 64, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
SIZES |= {"attn_implementation": "eager", "initializer_range": 0.3}


def llama(layers=2):
    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **SIZES)
    return transformers.LlamaModel(config).eval(), torch.randint(64, (2, 6))


def bert():
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **SIZES)).eval(), torch.randint(
        64, (2, 6)
    )


def resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic")
    return transformers.ResNetModel(config).eval(), torch.randn(2, 3, 32, 32)


# The model, the pass, the ATen operator that is made wrong, and the site: its operator, module and a part of its line.
FAULTS = [
    (llama, "forward", aten.silu, "silu", "layers.0.mlp.act_fn", "silu"),
    (llama, "forward", aten.rsqrt, "rsqrt", "layers.0.input_layernorm", "rsqrt"),
    (llama, "forward", aten.cos, "cos", "rotary_emb", "cos"),
    (llama, "forward", aten.neg, "neg", "layers.0.self_attn", "-x2"),
    (llama, "backward", aten.silu_backward, "silu", "layers.0.mlp.act_fn", "silu"),
    (llama, "backward", aten.embedding_dense_backward, "embedding", "embed_tokens", "embed_tokens("),
    (llama, "backward", aten._softmax_backward_data, "softmax", "layers.0.self_attn", "softmax"),
    (bert, "forward", aten.gelu, "gelu", "encoder.layer.0.intermediate.intermediate_act_fn", "act("),
    (bert, "forward", aten._softmax, "softmax", "encoder.layer.0.attention.self", "softmax"),
    (bert, "forward", aten.tanh, "tanh", "pooler.activation", "activation("),
    (bert, "forward", aten.native_layer_norm, "layer_norm", "embeddings.LayerNorm", "LayerNorm("),
    (bert, "backward", aten.gelu_backward, "gelu", "encoder.layer.0.intermediate.intermediate_act_fn", "act("),
    (bert, "backward", aten.tanh_backward, "tanh", "pooler.activation", "activation("),
    (bert, "backward", aten.native_layer_norm_backward, "layer_norm", "embeddings.LayerNorm", "LayerNorm("),
    (resnet, "forward", aten.convolution, "conv2d", "embedder.embedder.convolution", "convolution("),
    (resnet, "forward", aten.relu, "relu", "embedder.embedder.activation", "activation("),
    (resnet, "forward", aten.max_pool2d_with_indices, "max_pool2d", "embedder.pooler", "pooler("),
    (resnet, "backward", aten.threshold_backward, "relu", "embedder.embedder.activation", "activation("),
    (resnet, "backward", aten.convolution_backward, "conv2d", "embedder.embedder.convolution", "convolution("),
    (resnet, "backward", aten.max_pool2d_with_indices_backward, "max_pool2d", "embedder.pooler", "pooler("),
]


def scaled(result):
    if isinstance(result, tuple):
        return tuple(map(scaled, result))
    return result * 1.05 if result is not None and result.is_floating_point() else result


def faulty(operator, in_pass, in_module=""):
    """Make a backend in which one operator's results are 5% too large."""

    def plant(graph, example_inputs):
        for node in graph.graph.nodes:
            is_there = in_module in str(node.meta.get("nn_module_stack"))
            if is_there and getattr(node.target, "overloadpacket", None) is operator:
                node.target = lambda *args, _right=node.target, **kwargs: scaled(_right(*args, **kwargs))
        return make_boxed_func(torch.fx.Interpreter(graph).run)

    def right(graph, example_inputs):
        return make_boxed_func(graph)

    forward, backward = (plant, right) if in_pass == "forward" else (right, plant)
    return aot_autograd(fw_compiler=forward, bw_compiler=backward)


def failure(model, x, backend, **options):
    start = time.perf_counter()
    try:
        assert_matches_eager(model, (x,), backend=backend, **options)
    except ParityError as error:
        return error.site, time.perf_counter() - start
    raise RuntimeError("The fault was not caught.")


def verdict(make, in_pass, operator, op, module, code):
    site, _ = failure(*make(), faulty(operator, in_pass))
    if site is None or None in (site.op, site.module, site.line):
        return "not found"
    is_right = (site.stage, site.op, site.module) == ("backend", op, module)
    return "right" if is_right and code in linecache.getline(site.file, site.line) else f"wrong: {site}"


def measure():
    torch.manual_seed(0)
    verdicts = [verdict(*fault) for fault in FAULTS]
    for fault, found in zip(FAULTS, verdicts, strict=True):
        if found != "right":
            print(fault[2], found)
    yield (
        "Planted faults without their exact site, against all",
        len(FAULTS) - verdicts.count("right"),
        len(FAULTS),
        "",
        0.1,
    )
    for in_pass, operator in (("forward", aten.silu), ("backward", aten.silu_backward)):
        model, x = llama(layers=12)
        backend = faulty(operator, in_pass, "layers.11" if in_pass == "forward" else "")
        _, check = failure(model, x, backend, locate=False)
        site, whole = failure(model, x, backend)
        assert site.op == "silu", site
        yield f"Search in 12 layers, {in_pass}, against the failing check", whole - check, check, "s", 10
