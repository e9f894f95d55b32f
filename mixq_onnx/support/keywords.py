"""The keywords of the public functions: their types for editors, and a clear error for a misspelt one."""

import inspect
from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from typing import ParamSpec, TypeVar

from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed

P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")


def checking_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function answer a keyword that it doesn't take with a MixQError, which suggests the nearest one."""
    parameters = inspect.signature(function).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_POSITIONAL]

    @wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> R:
        for name in keywords:
            if name not in known:
                near = get_close_matches(name.lower(), known, 1)
                advice = f"Did you mean '{near[0]}'?" if near else f"Its keywords are {listed(known, len(known))}."
                raise MixQError(f"{function.__name__}() has no keyword '{name}'. {advice}")
        return function(*args, **keywords)

    return checked


def taking_fields_of(arguments: Callable[P, A]) -> Callable[[Callable[[A], R]], Callable[P, R]]:
    """Turn a function of one dataclass into a function of its fields, for type checkers and `help` too."""

    def decorate(function: Callable[[A], R]) -> Callable[P, R]:
        @wraps(function, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
        def spread(*args: P.args, **keywords: P.kwargs) -> R:
            return function(arguments(*args, **keywords))

        result = inspect.signature(function).return_annotation
        vars(spread)["__signature__"] = inspect.signature(arguments).replace(return_annotation=result)
        return checking_keywords(spread)

    return decorate
