"""Copies functions of this package into a script, with all that they refer to.

A function or a class is copied as its source. Each name in that source which its module defines is
then copied in turn: a constant as a literal, and anything of the standard library as an import. The
script has one namespace, so two different values cannot have the same name.
"""

import ast
import copy
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Self


class NotEmbeddable(Exception):
    """It has no source, or needs something that a script with no packages cannot have."""


class Embedding:
    """The imports, constants and definitions that a script needs, gathered as source."""

    def __init__(self, provided: set[str]) -> None:
        """Starts empty. The names in `provided` are never copied, since the script defines them."""
        self._provided = provided
        self._values: dict[str, Any] = {}
        self.imports: set[str] = set()
        self.constants: list[str] = []
        self.definitions: list[str] = []

    def add(self, value: Any, name: str = "") -> str:
        """Takes in a value with all that it refers to, and returns its name in the script.

        Raises NotEmbeddable if any of that cannot be copied. Part of it may have been added by
        then.
        """
        name = name or getattr(value, "__name__", "")
        if name in self._provided or (name in self._values and self._values[name] == value):
            return name
        if name in self._values or not name.isidentifier():
            raise NotEmbeddable(name)
        self._values[name] = value
        self._write(value, name)
        return name

    def copy(self) -> Self:
        """Returns an embedding to which things can be added without changing this one."""
        twin = copy.copy(self)
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        return twin

    def _write(self, value: Any, name: str) -> None:
        """Writes the constant, the import or the definition that gives `name` this value.

        What belongs to the standard library is imported, and any other function or class is copied.
        """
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

    def add_module(self, module: ModuleType) -> str:
        """Returns a module's source without its imports, and takes in what those name.

        Its docstring becomes a comment.
        """
        lines = inspect.getsource(module).splitlines()
        tree = ast.parse("\n".join(lines))
        end_of_imports = 0
        for node in tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._add_import(node, module)
                end_of_imports = node.end_lineno or end_of_imports
        heading = [f"# {line}".rstrip() for line in (ast.get_docstring(tree) or "").splitlines()]
        return "\n".join([*heading, *lines[end_of_imports:]])

    def _add_import(self, node: ast.Import | ast.ImportFrom, module: ModuleType) -> None:
        """Takes in what one of a module's imports names.

        What comes from the module's own package is left out, since the script has those modules
        whole.
        """
        origin = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            if not origin.startswith("canary."):
                self.imports.add(
                    f"from {origin} import {alias.name}" if origin else f"import {alias.name}"
                )
            elif not origin.startswith(module.__package__ or "") and _is_used(alias.name, module):
                self.add(vars(module)[alias.name], alias.name)

    def _define(self, value: Any) -> None:
        """Takes in the source of a function or a class, after all that it refers to."""
        try:
            source = textwrap.dedent(inspect.getsource(value))
        except (OSError, TypeError):
            raise NotEmbeddable(value) from None
        if "." in value.__qualname__:  # a method, or a function inside another
            raise NotEmbeddable(value)
        module = vars(sys.modules[value.__module__])
        for name in dict.fromkeys(_names_in(ast.parse(source))):
            if name in module:
                self.add(module[name], name)
        self.definitions.append(source.rstrip())


def _is_used(name: str, module: ModuleType) -> bool:
    """Returns whether a module needs this name when it runs."""
    return name in _names_in(ast.parse(inspect.getsource(module)))


def _names_in(node: ast.AST) -> Iterator[str]:
    """Yields the names in some code, but for those in annotations, which are never evaluated."""
    if isinstance(node, ast.Name):
        yield node.id
    for field, children in ast.iter_fields(node):
        for child in children if isinstance(children, list) else [children]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns"):
                yield from _names_in(child)


def _literal(value: Any) -> str:
    """Returns a value as an ASCII literal. Raises NotEmbeddable if it has none."""
    try:
        ast.literal_eval(ascii(value))
    except (ValueError, SyntaxError):
        raise NotEmbeddable(value) from None
    return ascii(value)
