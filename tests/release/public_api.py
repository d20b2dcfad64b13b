"""Walks the public API.

`python -m tests.release.public_api` writes docs/api.md from it, and with `--gaps` lists what the docstrings lack.
"""

import ast
import contextlib
import enum
import functools
import importlib
import inspect
import re
import sys
import textwrap
import types
import typing
from pathlib import Path

import agentstate.formats

REFERENCE = Path(__file__).parents[2] / "docs" / "api.md"
CORE = [
    "agentstate",
    *(f"agentstate.formats.{name}" for name in agentstate.formats.__all__),
    "agentstate.importing",
    "agentstate.exporting",
    "agentstate.search",
    "agentstate.testing",
]
INTEGRATIONS = [
    f"agentstate.integrations.{name}"
    for name in ("openai_agents", "langgraph", "pydantic_ai", "claude", "anthropic", "strands", "adk")
]
_MADE_BY_US = (agentstate.Run, agentstate.Session, agentstate.SyncRun, agentstate.SyncSession)
_MADE_BY_US += (agentstate.Memory, agentstate.SyncMemory)
_INTRO = """# API reference

These names are the public API; whatever else the package holds may change. `await` marks what must be awaited, and
`…` a default that is an object. A class lists only what it adds to its public base. This page is generated from the
source by `python -m tests.release.public_api`.
"""
_LISTS = ("Args", "Attributes", "Raises")
_SECTION = re.compile(r"^(Args|Attributes|Raises|Returns|Yields):\n((?: +.*\n?)+)", re.MULTILINE)


def is_ours(value):
    return getattr(value, "__module__", "").startswith("agentstate")


def members(cls):
    """The public methods and properties that a class has from our own code."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        value = inspect.getattr_static(cls, name)
        if (
            not name.startswith(("_", "test_"))
            and is_ours(owner)
            and (isinstance(value, property) or callable(getattr(cls, name)))
        ):
            yield name, getattr(cls, name), owner


@functools.cache
def _nodes(cls):
    """Finding the source of a class parses its whole module."""
    return [*ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))]


def attributes(cls):
    """The public fields and constants of a class, and whatever its methods set on an instance."""
    names = set()
    for base in filter(is_ours, cls.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
        for node in _nodes(base):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and getattr(node.value, "id", None) == "self":
                names.add(node.attr)
    methods = {name for name, _, _ in members(cls)}
    return sorted(name for name in names - methods if not name.startswith(("_", "test_")))


def parameters(value):
    """Each parameter as `name` or `name=default`, with `*` before those that are keywords only."""
    if value in _MADE_BY_US:
        return None
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    shown = []
    for each in signature.parameters.values():
        if each.name == "self" or each.name.startswith("_"):
            continue
        if each.kind is each.KEYWORD_ONLY and not any(name.startswith("*") for name in shown):
            shown.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        simple = isinstance(each.default, str | int | float | tuple | None) and not isinstance(
            each.default, enum.Enum
        )
        default = "" if each.default is each.empty else f"={each.default!r}" if simple else "=…"
        shown.append(stars + each.name + default)
    return shown


def _exported():
    """Each module's name, and its public names with their values."""
    for module in map(importlib.import_module, [*CORE, *INTEGRATIONS]):
        yield module.__name__, {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}


def _is_call(value):
    return (
        is_ours(value)
        and (inspect.isroutine(value) or inspect.isclass(value))
        and not typing.get_origin(value)
    )


def _constructor(cls):
    """What gives the parameters of a class, or None if users do not call it."""
    if issubclass(cls, Exception):
        return cls.__init__ if is_ours(cls.__init__) else None
    return (
        None
        if cls in _MADE_BY_US or issubclass(cls, enum.Enum) or getattr(cls, "_is_protocol", False)
        else cls
    )


def _original(cls, member=None):
    """The async class, or its member, that a sync one mirrors."""
    found = cls.__name__.startswith("Sync") and getattr(agentstate, cls.__name__.removeprefix("Sync"), None)
    return (getattr(found, member, None) if found and member else found) or None


def _class_doc(cls):
    """A class's own docstring and its constructor's."""
    own = [vars(cls).get("__doc__"), getattr(vars(cls).get("__init__"), "__doc__", None)]
    return "\n\n".join(
        inspect.cleandoc(text) for text in own if text and not text.startswith(cls.__name__ + "(")
    )


def _unmentioned(names, *docs):
    text = "\n".join(filter(None, docs))
    bare = dict.fromkeys(name.lstrip("*").partition("=")[0] for name in names if name != "*")
    return [name for name in bare if not re.search(rf"`\**{name}\b|^ +\**{name}:", text, re.MULTILINE)]


def gaps_of(name, value):
    """What the docstrings of a function or a class lack. A twin may point to its original, as in "See `put`"."""
    if inspect.isclass(value):
        names = [*((_constructor(value) and parameters(_constructor(value))) or ())]
        names += [each for each in getattr(value, "__struct_fields__", ()) if not each.startswith("_")]
        sources = filter(is_ours, [*value.__mro__, _original(value)])
        calls = [(name, names, [_class_doc(value), *map(_class_doc, sources)])]
        for member, each, _ in members(value):
            doc = inspect.getdoc(each)
            see = re.match(r"See `(\w+)`", doc or "")
            twin = getattr(value, see[1], None) if see else _original(value, member)
            calls.append((f"{name}.{member}", parameters(each) or (), [doc, twin and inspect.getdoc(twin)]))
    else:
        calls = [(name, parameters(value) or (), [inspect.getdoc(value)])]
    for call, names, docs in calls:
        if not docs[0]:
            yield f"{call} has no docstring"
        elif missing := _unmentioned(names, *docs):
            yield f"{call} never mentions {', '.join(missing)}"


def gaps():
    """What the docstrings of the whole API lack."""
    calls = {
        value: f"{module}.{name}"
        for module, names in _exported()
        for name, value in names.items()
        if _is_call(value)
    }
    return [gap for value, name in calls.items() for gap in gaps_of(name, value)]


def type_name(kind, aliases=()):
    """An annotation without module paths. `aliases` has the public names of types, which stand for them."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if named := next((name for name, alias in aliases if alias == kind), None):
        return named
    if isinstance(kind, str | typing.ForwardRef):
        return re.sub(r"\b(?:[a-z_]\w*\.)+", "", getattr(kind, "__forward_arg__", kind))
    if isinstance(kind, list):
        return f"[{', '.join(type_name(each, aliases) for each in kind)}]"
    if origin in (typing.Annotated, typing.ClassVar):
        return type_name(args[0], aliases)
    if origin is typing.Literal:
        return f"Literal[{', '.join(map(repr, args))}]"
    if origin in (typing.Union, types.UnionType):
        for name, alias in aliases:
            if isinstance(alias, types.UnionType) and set(alias.__args__) < set(args):
                args = tuple(dict.fromkeys(name if each in alias.__args__ else each for each in args))
        return " | ".join(type_name(each, aliases) for each in args)
    if origin:
        return origin.__name__ + type_name(list(args), aliases) * bool(args)
    return "None" if kind in (None, type(None)) else "..." if kind is ... else kind.__name__


def _attribute_type(cls, name):
    """As it is declared, or else the type of the constant or of the constructor's argument that it is set to."""
    for base in filter(is_ours, cls.__mro__):
        if (declared := inspect.get_annotations(base)).get(name, typing.ClassVar) is not typing.ClassVar:
            return declared[name]
        for node in _nodes(base):
            if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == f"self.{name}":
                return ast.unparse(node.annotation)
    if hasattr(cls, name) and not inspect.isdatadescriptor(getattr(cls, name)):
        return type(getattr(cls, name))
    return inspect.get_annotations(cls.__init__).get(name, inspect.Parameter.empty)


def _signature(name, value, aliases):
    declared, shown = inspect.signature(value), []
    for each in parameters(value):
        parameter, _, default = each.partition("=")
        kind = getattr(declared.parameters.get(parameter.lstrip("*")), "annotation", declared.empty)
        annotation = "" if kind is declared.empty else f": {type_name(kind, aliases)}"
        shown.append(parameter + annotation + f" = {default}" * bool(default))
    result, arrow = declared.return_annotation, ""
    if result is not declared.empty and not inspect.isclass(value) and value.__name__ != "__init__":
        arrow = f" -> {type_name(result, aliases)}"
        # `contextmanager` leaves the annotation of the generator in place.
        if inspect.isfunction(value) and value.__code__.co_filename == contextlib.__file__:
            arrow = arrow.replace("Iterator[", "ContextManager[", 1)
    return f"`{'await ' * inspect.iscoroutinefunction(value)}{name}({', '.join(shown)}){arrow}`"


def _sections(doc):
    """The prose of a docstring, and the items of each section by its title."""
    found = {}
    for title, body in _SECTION.findall(doc):
        items = re.split(r"\n(?=\S)", textwrap.dedent(body).strip()) if title in _LISTS else [body]
        found.setdefault(title, []).extend(" ".join(item.split()) for item in items)
    return re.sub(r"\n{3,}", "\n\n", _SECTION.sub("", doc)).strip(), found


def _markdown(prose, sections, fields=()):
    items = [re.sub(r"^([*\w]+):", r"`\1`:", item) for item in sections.get("Args", ())] + list(fields)
    items += [f"**{title}:** {item}" for title in ("Returns", "Yields") for item in sections.get(title, ())]
    items += [re.sub(r"^([\w., ]+):", r"**Raises** `\1`:", item) for item in sections.get("Raises", ())]
    return [prose, "\n".join(f"- {item}" for item in items)]


def _function(title, name, value, aliases):
    return [title, _signature(name, value, aliases), *_markdown(*_sections(inspect.getdoc(value) or ""))]


def _class(name, cls, public, aliases):
    bases = [base for base in cls.__mro__[1:] if base in public or base.__module__ == "builtins"]
    inherited = {each for base in bases if base in public for each in (*dir(base), *attributes(base))}
    prose, sections = _sections(_class_doc(cls))
    about = {
        item.partition(":")[0]: item.partition(":")[2]
        for base in filter(is_ours, reversed(cls.__mro__))
        for item in _sections(_class_doc(base))[1].get("Attributes", ())
    }
    order = getattr(cls, "__struct_fields__", None) or list(about)
    fields, methods = [], []
    for each in sorted(attributes(cls), key=lambda each: order.index(each) if each in order else len(order)):
        if each not in inherited:
            kind = _attribute_type(cls, each)
            annotation = "" if kind is inspect.Parameter.empty else f": {type_name(kind, aliases)}"
            fields.append(f"`{each}{annotation}`{about.get(each, '')}")
    for member, each, _ in members(cls):
        if member in inherited or _original(cls, member):
            continue
        if isinstance(each, property):
            kind = type_name(inspect.signature(each.fget).return_annotation, aliases)
            fields.append(f"`{member}: {kind}` {' '.join((inspect.getdoc(each) or '').split())}")
        else:
            methods += _function(f"#### {name}.{member}", member, each, aliases)
    constructor = _constructor(cls)
    heading = (
        [_signature(name, constructor, aliases)]
        if constructor and parameters(constructor) is not None
        else []
    )
    parents = [
        each
        for each in bases
        if each not in (object, tuple) and not any(each in b.__mro__[1:] for b in bases)
    ]
    heading += [f"Extends {' and '.join(f'`{each.__name__}`' for each in parents)}."] * bool(parents)
    return [f"### {name}", " ".join(heading), *_markdown(prose, sections, fields), *methods]


def reference():
    """The text of docs/api.md."""
    everything = [item for _, names in _exported() for item in names.items()]
    aliases = [(name, value) for name, value in everything if typing.get_origin(value)]
    public = {value for _, value in everything if inspect.isclass(value)}
    blocks, homes = [_INTRO.strip()], {}
    for module, names in _exported():
        values, calls = [], []
        for name, value in names.items():
            if typing.get_origin(value):
                others = [each for each in aliases if each[1] != value]
                values.append(f"- `{name} = {type_name(value, others)}`")
            elif not _is_call(value):
                values.append(f"- `{name}: {type(value).__name__}`")
            elif (home := homes.setdefault(value, f"{module}.{name}")) != f"{module}.{name}":
                values.append(f"- `{name}` is `{home}`")
            elif inspect.isclass(value):
                calls += _class(name, value, public, aliases)
            else:
                calls += _function(f"### {name}", name, value, aliases)
        blocks += [f"## {module}", "\n".join(values), *calls]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    if "--gaps" in sys.argv:
        sys.exit("\n".join(gaps()) or 0)
    REFERENCE.write_text(reference(), encoding="utf-8")
