"""Describes the public interface as plain data, and says what a later one breaks of it."""

import argparse
import ast
import dataclasses
import importlib
import inspect
from inspect import Parameter
from unittest import mock

MODULES = ["lifeguard", "lifeguard.audit", "lifeguard.ort", "lifeguard.tf"]
PROTOCOLS = ["__aenter__", "__aexit__", "__enter__", "__exit__"]
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def describe(module_name, *, inherited=True):
    """Each public name and member of a module, as a signature or as a kind of thing.

    `inherited` includes what only another package's base class has, which varies with its version.
    """
    module = importlib.import_module(module_name)
    found = {}
    for name in module.__all__:
        obj = getattr(module, name)
        if not inspect.isclass(obj):
            found[name] = _signature(obj) if callable(obj) else "attribute"
            continue
        found[name] = "class " + " ".join(_public_bases(obj))
        if not issubclass(obj, BaseException):
            found[f"{name}()"] = _signature(obj)
        if dataclasses.is_dataclass(obj):
            found |= {f"{name}.{field.name}": "attribute" for field in dataclasses.fields(obj)}
        found |= {f"{name}.{each}": _member(obj, each) for each in _members(obj, inherited)}
    return {name: found[name].strip() for name in sorted(found)}


def _is_ours(cls):
    return cls.__module__.partition(".")[0] == "lifeguard"


def _public_bases(cls):
    for base in cls.__mro__[1:-1]:
        if base.__module__ in MODULES or not (_is_ours(base) or base.__module__ == "typing"):
            yield base.__name__


def _members(cls, inherited):
    names = {name for base in cls.__mro__ if inherited or _is_ours(base) for name in vars(base)}
    return [name for name in names if not name.startswith("_") or name in PROTOCOLS]


def _member(cls, name):
    member = getattr(cls, name, None)
    if name in PROTOCOLS:
        return "protocol"
    if not callable(member):
        return "attribute"
    raw = inspect.getattr_static(cls, name)
    if isinstance(raw, staticmethod) or getattr(member, "__self__", None) is cls:
        return "classmethod " + _signature(member)
    return _signature(member, skip=1)


def _signature(function, skip=0):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # written in C; if it has arguments, it needs a __text_signature__
        return "()"
    if skip and parameters[0].kind in POSITIONAL:
        del parameters[0]
    plain = [p.replace(annotation=p.empty, default=_literal(p.default)) for p in parameters]
    return str(inspect.Signature(plain))


def _literal(default):
    """A default that has no literal, such as a private sentinel, is written as Ellipsis."""
    try:
        ast.literal_eval(repr(default))
    except (SyntaxError, ValueError):
        return default if default is Parameter.empty else ...
    return default


def breakage(old, new):
    """How a program written for the description `old` could fail with `new`, or None."""
    if new is None:
        return "it is gone"
    old_kind, _, old_rest = old.partition("(")
    new_kind, _, new_rest = new.partition("(")
    if old_rest and new_rest and old_kind == new_kind:
        return _call_breakage(_parameters(old_rest), _parameters(new_rest))
    if old.startswith("class") and not old_rest and set(old.split()) <= set(new.split()):
        return None
    return None if old == new else f"it was {old!r}, and is {new!r}"


def _parameters(text):
    return inspect.signature(eval(f"lambda {text[:-1]}: None")).parameters


def _call_breakage(old, new):
    places = [p for p in new.values() if p.kind in POSITIONAL]
    kinds = {p.kind for p in new.values()}
    matched = set()
    for index, was in enumerate(old.values()):
        if was.kind in VARIADIC:
            if was.kind not in kinds or (was.kind is was.VAR_POSITIONAL and len(places) > index):
                return f"{was} takes less than it did"
            continue
        by_place = places[index] if index < len(places) else None
        now = by_place if was.kind is was.POSITIONAL_ONLY else new.get(was.name)
        if now is None or now.kind in VARIADIC:
            return f"{was.name} is gone"
        if was.kind in POSITIONAL and now is not by_place:
            return f"{was.name} has left its position"
        if was.kind is not was.POSITIONAL_ONLY and now.kind is now.POSITIONAL_ONLY:
            return f"{was.name} cannot be passed by name"
        if was.default is ...:  # it may be left out, and the docs do not say what that stands for
            if now.default is now.empty:
                return f"{was.name} has become required"
        elif was.default is not was.empty and repr(now.default) != repr(was.default):
            return f"{was} has become {now}"
        matched.add(now.name)
    for now in new.values():
        if now.name not in matched and now.default is now.empty and now.kind not in VARIADIC:
            return f"{now.name} is new, and required"
    return None


def describe_commands():
    """The flags of each subcommand, taken from the parser that the command builds."""
    from lifeguard._cli import main

    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        main([])
    [commands] = [a.choices for a in parse.call_args.args[0]._actions if a.nargs == argparse.PARSER]
    return {
        f"{command} {flag}": _flag(action)
        for command, parser in commands.items()
        for action in parser._actions
        for flag in action.option_strings
    }


def _flag(action):
    return {
        "takes_value": action.nargs != 0,
        "repeats": isinstance(action, argparse._AppendAction),
        "required": action.required,
        "default": action.default,
        "choices": action.choices,
    }
