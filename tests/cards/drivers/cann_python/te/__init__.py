"""With its Ascend plugin loaded, MindSpore imports CANN's Python modules. Any name in them will do."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest import mock


class AnyName(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.MagicMock(name=name)


class Finder:
    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in ("te", "tbe", "topi", "impl") else None

    def create_module(self, spec):
        return AnyName(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.append(Finder())
