"""Lets both clients share one signature for each call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Call = TypeVar("Call")
Client = TypeVar("Client")
Result = TypeVar("Result")


def takes(
    build: Callable[Arguments, Call],
) -> Callable[[Callable[[Client, Call], Result]], Callable[Concatenate[Client, Arguments], Result]]:
    """Gives a method the arguments of `build`, and passes it what `build` makes of them."""

    def decorate(method: Callable[[Client, Call], Result]) -> Any:
        @functools.wraps(method)
        def wrapper(self: Client, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return method(self, build(*args, **kwargs))

        signature = inspect.signature(method)
        parameters = [signature.parameters["self"], *inspect.signature(build).parameters.values()]
        vars(wrapper)["__signature__"] = signature.replace(parameters=parameters)
        wrapper.__doc__ = f"{method.__doc__}\n\n{inspect.getdoc(build)}"
        return wrapper

    return decorate
