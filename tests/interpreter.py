"""Spares Triton's interpreter work that has no effect, which is nearly half of its time."""

from dataclasses import replace
from importlib.util import find_spec


def speed_up_interpreter():
    if not find_spec("triton"):
        return
    from triton.runtime import interpreter

    # A fork has it done already.
    if hasattr(interpreter, "_patch_lang") and interpreter._patch_lang.__module__ != __name__:
        _patch_once_per_launch(interpreter)
    builder = interpreter.interpreter_builder
    # It tests every integer operation for overflow, and ignores the outcome unless it is debugging.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once_per_launch(interpreter):
    """It patches `triton.language` anew at each call of one kernel by another.

    Within a launch, doing so a second time for functions of the same module changes nothing.
    """
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in modules:
            return None
        modules.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        modules.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
