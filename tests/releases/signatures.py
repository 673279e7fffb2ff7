"""The public API as plain data, so that one version's can be stored and set beside another's."""

import dataclasses
import inspect

import codistill


def public_api():
    """Each public name with its parameters. A field or a property has None in their place."""
    api = {}
    for name in codistill.__all__:
        value = getattr(codistill, name)
        api[name] = parameters(value)
        if inspect.isclass(value):
            api |= {f"{name}.{member}": each for member, each in members(value).items()}
    return api


def members(cls):
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    values = {name: getattr(cls, name, None) for name in sorted({*dir(cls), *fields})}
    return {
        name: parameters(value) if inspect.isroutine(value) else None
        for name, value in values.items()
        if not name.startswith("_")
    }


def parameters(function):
    """Each parameter's kind, and then any default, in the order of the signature."""
    return {
        name: each.kind.description + f" = {each.default!r}" * (each.default is not each.empty)
        for name, each in inspect.signature(function).parameters.items()
        if not name.startswith("_")
    }
