"""Spares Triton's interpreter needless work, over half of its time, and steadies its sums."""

from dataclasses import replace
from importlib.util import find_spec


def speed_up_interpreter():
    if not find_spec("triton"):
        return
    from triton import language
    from triton.runtime import interpreter

    # A fork has it done already.
    if hasattr(interpreter, "_patch_lang") and interpreter._patch_lang.__module__ != __name__:
        _patch_once_per_launch(interpreter)
        _derive_once_per_type(interpreter, language)
        _sum_products_in_float64(interpreter)
    builder = interpreter.interpreter_builder
    # It tests every integer operation for overflow, and ignores the outcome unless it is debugging.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _sum_products_in_float64(interpreter):
    """BLAS sums a row in an order that depends on its place in the tile. Tensor cores do not."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    dot = builder.create_dot

    def wide_dot(self, left, right, total, *options):
        wide = handle(total.data.astype("float64"), interpreter.tl.float64)
        result = dot(self, left, right, wide, *options)
        return handle(result.data.astype(total.data.dtype), total.dtype.scalar)

    builder.create_dot = wide_dot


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


def _derive_once_per_type(interpreter, language):
    """At every operation it builds types anew, and works out from them a tensor's attributes."""
    block, initialize = language.block_type, language.tensor.__init__

    @_cached_by_type_names
    def attributes(type):
        initialize(model := object.__new__(language.tensor), None, type)
        return vars(model)

    def copy_attributes(self, handle, type):
        vars(self).update(attributes(type), handle=handle)

    language.tensor.__init__ = copy_attributes
    block.with_element_ty = _cached_by_type_names(block.with_element_ty)
    block.to_ir = _cached_by_type_names(block.to_ir)
    interpreter._get_np_dtype = _cached_by_type_names(interpreter._get_np_dtype)


def _cached_by_type_names(function):
    """Triton's types cannot all be hashed, but a name tells all: `<(16, 64), pointer<fp32>>`."""
    results = {}

    def cached(type, *rest):
        key = type.name, *(getattr(argument, "name", argument) for argument in rest)
        if key not in results:
            results[key] = function(type, *rest)
        return results[key]

    return cached
