"""Temporary changes to one module instance, which leave its class and other models alone."""

from contextlib import ExitStack


def override(undo: ExitStack, module: object, name: str, value: object) -> None:
    """Sets an attribute until `undo` closes."""
    if name in vars(module):
        undo.callback(setattr, module, name, getattr(module, name))
    else:
        undo.callback(delattr, module, name)
    setattr(module, name, value)
