"""A script that takes private names of torch's away from the package, as a release that renames them would."""

import contextlib
import gc
import importlib
import inspect
import os
import pkgutil
import sys
import threading
import traceback
import unittest
import warnings

import torch
import torch._dynamo

_hidden = {}  # the names, by the id of their owner


def is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith(("compiler_testing", "pkgutil"))


class Gone:
    """Takes the place of a class's attribute."""

    def __init__(self, attribute):
        self.attribute = attribute

    def __get__(self, instance, owner):
        if is_ours(sys._getframe(1)):
            raise AttributeError("it has gone")
        return self.attribute.__get__(instance, owner) if hasattr(self.attribute, "__get__") else self.attribute


def hide(path):
    """The name stays in view of torch itself, which would have been renamed with it."""
    parent, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(parent)
    if isinstance(owner, type):
        return setattr(owner, name, Gone(inspect.getattr_static(owner, name)))

    names = _hidden.setdefault(id(owner), set())
    names.add(name)
    if len(names) > 1:
        return None

    class Hiding(type(owner)):
        def __getattribute__(self, key):
            if key in names and is_ours(sys._getframe(1)):
                raise AttributeError(f"{parent}.{key}")
            return super().__getattribute__(key)

        def __getattr__(self, key):
            if (key in names and is_ours(sys._getframe(1))) or not hasattr(super(), "__getattr__"):
                return super().__getattribute__(f"{parent}.{key}" if key in names else key)
            return super().__getattr__(key)

    base = threading.local if isinstance(owner, threading.local) else object
    return base.__setattr__(owner, "__class__", Hiding)


def import_everything():
    package = importlib.import_module("compiler_testing")
    for module in pkgutil.walk_packages(package.__path__, "compiler_testing."):
        importlib.import_module(module.name)
    return package


def on_import(paths):
    for path in sorted(paths, key=len, reverse=True):  # a name before its owner
        with contextlib.suppress(AttributeError, ImportError):  # this release lacks it anyway
            hide(path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        import_everything()


def check_without(paths, package):
    from compiler_testing._base.gate import FEATURES, exists

    for path in sorted(paths, key=len, reverse=True):
        hide(path)

    class Healthy(package.CompilerTestCase):
        on_leak = "fail"

        def test_1_is_eager(self):
            with torch.no_grad():
                self.assertEqual((torch.ones(1) + 1).item(), 2)

        def test_2_compiles(self):
            self.assertEqual(torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)).item(), 2)

    result = unittest.TestResult()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        unittest.defaultTestLoader.loadTestsFromTestCase(Healthy).run(result)
        assert result.wasSuccessful(), result.errors + result.failures
        with package.isolated("ignore") as scope:
            torch.set_warn_always(True)
        assert [leak.name for leak in scope.leaks] == ["warn always"] and not torch.is_warn_always_enabled()
        lost = [feature for feature in FEATURES if set(paths) & set(feature.needs) and not feature.works]
    messages = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert len(messages) == len(set(messages)), messages
    for path in paths:
        own = [feature for feature in lost if path in feature.needs]
        is_only_sign = any(feature.only_with and not any(map(exists, feature.only_with)) for feature in own)
        assert own and (is_only_sign or any(path in message for message in messages)), (path, messages)


def in_turn(groups):
    """Hide each group of names, which commas part, in a fork of its own."""
    package = import_everything()
    paths = ",".join(groups).split(",")
    for path in paths:
        pkgutil.resolve_name(path)
    torch.compile(lambda x: x - 1, backend="eager")(torch.ones(1))
    gc.freeze()
    failed = []
    for group in groups:
        if not (child := os.fork()):
            try:
                check_without(group.split(","), package)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        if os.waitpid(child, 0)[1]:
            failed.append(group)
    assert not failed, failed
    print(len(paths), "names hidden")


if __name__ == "__main__":
    {"on_import": on_import, "in_turn": in_turn}[sys.argv[1]](sys.argv[2:])
