"""Read YAML as people type it, and write YAML that reads back the same."""

import pkgutil
import re
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?(?:{_DIGITS}|0x[0-9a-fA-F]+)$")
_NONE = re.compile("None$")
_FLOAT = re.compile(
    rf"(?:[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))$"
)


class _Loader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, in which ``1e-3`` is text, ``010`` is 8, ``1:30`` is 90 and the last of two keys wins."""

    #: If any, only the first of these entries that the document has is checked for repeated keys.
    wanted: Sequence[str] = ()

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value, 16 if "x" in node.value else 10)

    def construct_float(self, node: yaml.ScalarNode) -> float:
        value = self.construct_yaml_float(node)
        return int(value) if "e" in node.value.lower() and value.is_integer() and abs(value) < 2**53 else value

    def construct_name(self, name: str, node: yaml.Node) -> Any:
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise yaml.MarkedYAMLError(problem=f"can't import {name} ({error})", problem_mark=node.start_mark) from None

    def construct_document(self, node: yaml.Node) -> Any:
        checked = node
        if isinstance(node, yaml.MappingNode) and node.tag == f"{_TAG}map":
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                    key.tag = f"{_TAG}str"  # An environment's name stays text, whatever it looks like.
            if self.wanted:
                entries = ([pair for pair in node.value if pair[0].value == name] for name in self.wanted)
                checked = yaml.MappingNode(node.tag, next(filter(None, entries), []))
        self._check_keys(checked, set())
        return super().construct_document(node)

    def _check_keys(self, node: yaml.Node, visited: set[int]) -> None:
        if id(node) in visited or isinstance(node, yaml.ScalarNode):
            return
        visited.add(id(node))
        lines: dict[str, int] = {}
        for child in node.value:
            if isinstance(node, yaml.MappingNode):
                key, child = child
                if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                    if key.value in lines:
                        problem = f"`{key.value}` is already set on line {lines[key.value]}. Keep one of the two"
                        raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                    lines[key.value] = key.start_mark.line + 1
            self._check_keys(child, visited)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", _INTEGER, list("-+0123456789"))
_Loader.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+.0123456789"))
_Loader.add_implicit_resolver(f"{_TAG}null", _NONE, ["N"])
_Loader.add_constructor(f"{_TAG}int", _Loader.construct_integer)
_Loader.add_constructor(f"{_TAG}float", _Loader.construct_float)
# What rl-zoo writes into a run's config.yml.
_Loader.add_constructor(f"{_TAG}python/tuple", lambda loader, node: tuple(loader.construct_sequence(node, deep=True)))  # type: ignore[arg-type]
_Loader.add_multi_constructor(f"{_TAG}python/name:", _Loader.construct_name)
_Loader.add_constructor(
    f"{_TAG}python/object/apply:collections.OrderedDict",
    lambda loader, node: dict(*loader.construct_sequence(node, deep=True)),  # type: ignore[arg-type]
)


class Unread(str):
    """Stands for a Python object in a run's files. For a class or a function, it is the import path."""


class _RunLoader(_Loader):
    """Imports nothing and calls nothing."""


_RunLoader.add_multi_constructor(f"{_TAG}python/name:", lambda _, name, node: Unread(name))
_RunLoader.add_multi_constructor(f"{_TAG}python/object", lambda _, name, node: Unread(yaml.serialize(node)))


def holds_objects(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, Unread) or any(map(holds_objects, parts))


class _Dumper(yaml.Dumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+.0123456789"))  # So that the text "1e5" is quoted.
_Dumper.add_implicit_resolver(f"{_TAG}null", _NONE, ["N"])
_Dumper.add_representer(OrderedDict, _Dumper.represent_dict)
_Dumper.add_representer(Unread, lambda dumper, text: dumper.represent_str(str(text)))
_Dumper.add_representer(dict, lambda dumper, data: dumper.represent_mapping(f"{_TAG}map", data, flow_style=False))


def parse_yaml(text: str | bytes, source: str, *, skip_objects: bool = False, wanted: Sequence[str] = ()) -> Any:
    """The document's value, or an error that names ``source`` and the line.

    :param skip_objects: Give :class:`Unread` for each Python object. Otherwise a class is imported, and an instance refused.
    :param wanted: The entries to look for, in order. A repeated key is an error only in the first that is there.
    """
    try:
        loader = (_RunLoader if skip_objects else _Loader)(text)
        # Text pasted from a web page or a chat is often indented with no-break spaces.
        loader.buffer = re.sub("(?m)^[ \xa0]+|(?<=:)\xa0+", lambda spaces: " " * len(spaces[0]), loader.buffer)
        loader.wanted = wanted
        return loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        hint = " Indent with spaces, not tabs." if repr("\t") in str(error.problem) else ""
        raise ValueError(f"{source}, line {line + 1}: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{source} can't be read as text ({error.reason}). Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{source} is not valid YAML: {str(error).splitlines()[0]}") from None


def read_yaml(path: Path, **options: Any) -> Any:
    return parse_yaml(path.read_bytes(), str(path), **options)


def dump_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=1000)
