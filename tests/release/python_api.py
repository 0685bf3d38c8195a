"""The names, parameters, fields and errors of ckptfs_api."""

import dataclasses
import inspect

import ckptfs_api


def observe():
    public = {name: getattr(ckptfs_api, name) for name in ckptfs_api.__all__}
    for name, thing in public.items():
        yield "ckptfs_api", name
        if inspect.isfunction(thing):
            yield from _of_function(name, inspect.signature(thing).parameters.values())
        elif inspect.isclass(thing) and issubclass(thing, BaseException):
            bases = (base.__name__ for base in thing.__mro__[1:] if base in (Exception, *public.values()))
            yield from ((name, f"is caught as {base}") for base in bases)
        elif dataclasses.is_dataclass(thing):
            yield from ((name, f"has the field {field.name}") for field in dataclasses.fields(thing))
        elif inspect.isclass(thing):
            for method, function in inspect.getmembers(thing, inspect.isfunction):
                if not method.startswith("_"):
                    _, *parameters = inspect.signature(function).parameters.values()
                    yield from _of_function(f"{name}.{method}", parameters)


def _of_function(name, parameters):
    required = [each.name for each in parameters if each.default is each.empty]
    yield name, f"needs only ({', '.join(required)})"
    for position, each in enumerate(parameters, 1):
        if each.kind is not each.KEYWORD_ONLY:
            yield name, f"takes {each.name} in place {position}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield name, f"takes {each.name} by name"
        if each.default is not each.empty:
            yield name, f"{each.name} is {each.default!r} by default"
