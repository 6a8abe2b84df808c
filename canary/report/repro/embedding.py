"""Copies functions of this package into a script, with all that they refer to."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any


class NotEmbeddable(Exception):
    """It has no source, or needs something that a script with no packages cannot have."""


class Embedding:
    def __init__(self, provided: set[str]) -> None:
        """The script itself defines the names in `provided`."""
        self._provided = provided
        self._values: dict[str, Any] = {}
        self.imports: set[str] = set()
        self.constants: list[str] = []
        self.definitions: list[str] = []

    def add(self, value: Any, name: str = "") -> str:
        """Returns the name under which the script has it."""
        name = name or getattr(value, "__name__", "")
        if name in self._provided or (name in self._values and self._values[name] == value):
            return name
        if name in self._values or not name.isidentifier():
            raise NotEmbeddable(name)
        self._values[name] = value
        home = getattr(value, "__name__" if inspect.ismodule(value) else "__module__", "")
        if isinstance(value, re.Pattern):
            self.imports.add("import re")
            self.constants.append(f"{name} = re.compile({value.pattern!a}, {value.flags})")
        elif home.partition(".")[0] in sys.stdlib_module_names:
            origin = f"import {home}" if inspect.ismodule(value) else f"from {home} import {name}"
            self.imports.add(origin)
        elif callable(value):
            self._define(inspect.unwrap(value))
        else:
            self.constants.append(f"{name} = {_literal(value)}")
        return name

    def add_module(self, module: ModuleType) -> str:
        """Returns a module's source without its imports, and takes in what those name."""
        lines = inspect.getsource(module).splitlines()
        tree, last = ast.parse("\n".join(lines)), 0
        for node in tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._add_import(node, module)
                last = node.end_lineno or last
        return "\n".join([f"# {ast.get_docstring(tree)}", *lines[last:]])

    def _add_import(self, node: ast.Import | ast.ImportFrom, module: ModuleType) -> None:
        origin = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            if not origin.startswith("canary."):
                self.imports.add(
                    f"from {origin} import {alias.name}" if origin else f"import {alias.name}"
                )
            elif not origin.startswith(module.__package__ or "") and _is_used(alias.name, module):
                self.add(vars(module)[alias.name], alias.name)

    def _define(self, value: Any) -> None:
        try:
            source = textwrap.dedent(inspect.getsource(value))
        except (OSError, TypeError):
            raise NotEmbeddable(value) from None
        if "." in value.__qualname__:
            raise NotEmbeddable(value)
        module = vars(sys.modules[value.__module__])
        for name in dict.fromkeys(_names_in(ast.parse(source))):
            if name in module:
                self.add(module[name], name)
        self.definitions.append(source.rstrip())


def _is_used(name: str, module: ModuleType) -> bool:
    return name in _names_in(ast.parse(inspect.getsource(module)))


def _names_in(node: ast.AST) -> Iterator[str]:
    """Annotations are never evaluated, so their names are not needed."""
    if isinstance(node, ast.Name):
        yield node.id
    for field, children in ast.iter_fields(node):
        for child in children if isinstance(children, list) else [children]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns"):
                yield from _names_in(child)


def _literal(value: Any) -> str:
    try:
        ast.literal_eval(ascii(value))
    except (ValueError, SyntaxError):
        raise NotEmbeddable(value) from None
    return ascii(value)
