"""Backends that are wrong on purpose."""


def rewriting(change):
    """Passes each output through ``change(output, graph_arguments)``."""

    def backend(graph, inputs):
        return lambda *args: [change(out, args) for out in graph(*args)]

    return backend


def scaling_gradients(factor):
    def change(out, args):
        view = out.view_as(out)
        if view.requires_grad:
            view.register_hook(lambda grad: grad * factor)
        return view

    return rewriting(change)


def drops_writes(graph, inputs):
    return lambda *args: graph(*(arg.clone() if hasattr(arg, "clone") else arg for arg in args))
