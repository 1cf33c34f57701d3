"""The source that a process runs: keeping it as it was at the start, and telling one version of it from another."""

import ast
import functools
import hashlib
import inspect
import linecache
import os
import sys
import sysconfig
import textwrap
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

PACKAGE = Path(__file__).parent
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "ctx", "kind")


def pin(path: str | None, *, again: bool = False) -> None:
    """Keep a file's lines in memory. MindSpore reads a function's source whenever it compiles a graph that calls it."""
    entry = linecache.cache.get(path or "", ())
    if path and os.path.isfile(path) and (again or len(entry) != 4 or entry[1] is not None):
        lines = linecache.updatecache(path)
        linecache.cache[path] = (0, None, lines, path)  # an entry with no time is never checked against the disk


def pin_loaded() -> list[str]:
    """Pin txl's own loaded files, and return them."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "txl"]
    files = sorted({module.__file__ for module in modules if module.__file__})
    for path in files:
        pin(path)
    return files


def pinned_text(path: str) -> str:
    pin(path)
    return "".join(linecache.getlines(path))


@functools.cache
def package_digest() -> str:
    """Of all of txl's source."""
    sources = sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".cc", ".h"))
    return digest_of_values(
        *(pinned_text(str(path)) if path.suffix == ".py" else path.read_text("utf-8") for path in sources)
    )


def is_ours_or_users(path: str | None) -> bool:
    """As opposed to a library's file."""
    if not path or path.startswith("<frozen"):
        return False
    return Path(path).is_relative_to(PACKAGE) or not (path.startswith(_LIBRARIES) or "-packages" in path)


def members_of(cls: type) -> dict[str, str]:
    """A digest of each method and constant that the class itself defines. Comments and layout do not count."""
    own = {name: value for name, value in vars(cls).items() if not name.startswith("_") or inspect.isfunction(value)}
    return {
        name: digest_of_values(_describe(value, (), set())) for name, value in own.items() if not _is_generated(value)
    }


def digest_of(cls: type) -> str:
    return digest_of_values(members_of(cls), [base.__name__ for base in cls.__bases__])


def _is_generated(value: object) -> bool:
    return isinstance(value, FunctionType) and inspect.unwrap(value).__code__.co_filename == "<string>"


def _describe(value: object, names: tuple[str, ...], seen: set[int]) -> object:
    """A function with all that it calls outside libraries. `names` are those that the caller may look up in `value`."""
    value = getattr(value, "fn", None) or getattr(value, "fget", None) or getattr(value, "__func__", value)
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, tuple | list):
        return [_describe(item, names, seen) for item in value]
    if isinstance(value, dict):
        return [(str(key), _describe(item, names, seen)) for key, item in value.items()]
    if id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, FunctionType) and is_ours_or_users(
            (function := inspect.unwrap(value)).__code__.co_filename
        ):
            tree, used = _parsed(function.__code__, function.__code__.co_filename)
            return tree, [
                (n, _describe(function.__globals__[n], used, seen)) for n in used if n in function.__globals__
            ]
        if isinstance(value, ModuleType) and is_ours_or_users(getattr(value, "__file__", None)):
            return [(name, _describe(vars(value)[name], names, seen)) for name in names if name in vars(value)]
    return getattr(value, "__name__", type(value).__name__)


@functools.cache
def _parsed(code: CodeType, path: str) -> tuple[object, tuple[str, ...]]:
    """A function's syntax, in a form that Python's releases agree on, and the names that it uses."""
    pin(path)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda within a longer statement
        return (code.co_code, [c for c in code.co_consts if not isinstance(c, CodeType)]), code.co_names
    names: set[str] = set()

    def plain(node: object) -> object:
        if isinstance(node, list):
            return [plain(item) for item in node if not _is_docstring(item)]
        if not isinstance(node, ast.AST):
            return node
        if isinstance(node, ast.Name | ast.Attribute):
            names.add(node.id if isinstance(node, ast.Name) else node.attr)
        kept = [(name, plain(value)) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS]
        return type(node).__name__, [(name, value) for name, value in kept if value is not None and value != []]

    return plain(tree), tuple(sorted(names))


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def digest_of_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]
