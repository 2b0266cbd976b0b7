"""The LLVM instructions for each arithmetic operation of the IR, on scalars or on vectors."""

from collections.abc import Sequence

from fmdp_jax.llvm_backend.codegen.writer import Register, Writer, format_constant, get_element_type
from fmdp_jax.llvm_backend.ir import Value

INTRINSICS = {"abs": "fabs"} | {
    name: name for name in ("sqrt", "floor", "ceil", "roundeven", "ctpop")
}


def emit_operation(writer: Writer, value: Value, operands: Sequence[Register]) -> Register:
    operation, first = value.operation, operands[0]
    kind = value.operands[0].dtype.kind
    # Unsigned instructions are simpler, and serve any operands that cannot be negative.
    sign = "s" if kind == "i" and any(x.low < 0 for x in value.operands) else "u"
    match operation:
        case "select":
            return writer.emit_select(*operands)
        case "add" | "sub" | "mul" | "div" if kind == "f":
            return writer.emit_binary(f"f{operation}", *operands)
        case "eq" | "lt" | "le" if kind == "f":
            return writer.emit_binary(f"fcmp o{operation}", *operands)
        case "add" | "sub" | "mul" | "and" | "or" | "xor" | "shl":
            return writer.emit_binary(operation, *operands)
        case "eq":
            return writer.emit_binary("icmp eq", *operands)
        case "lt" | "le":
            # x86 compares vectors only as signed.
            return writer.emit_binary(f"icmp {'s' if kind == 'i' else 'u'}{operation}", *operands)
        case "div" | "rem" if first.width and not value.operands[1].is_constant:
            return _emit_vector_division(writer, operation, "s" if kind == "i" else "u", *operands)
        case "div" | "rem":
            return writer.emit_binary(sign + operation, *operands)
        case "shr":
            return writer.emit_binary("ashr" if sign == "s" else "lshr", *operands)
        case "min" | "max":
            return writer.emit_intrinsic(sign + operation, *operands)
        case "fma":
            return writer.emit_intrinsic("fma", *operands)
        case "rotate":
            return writer.emit_intrinsic("fshl", first, *operands)
        case "ctlz":
            return writer.emit_intrinsic("ctlz", first, format_constant(0, "i1"))
        case "neg":
            return writer.emit(f"fneg {first}", *first[1:])
        case "bitcast":
            return writer.emit_cast("bitcast", first, get_element_type(value.dtype))
        case "convert":
            return _emit_conversion(writer, value, first)
        case "pack":
            low, high = (writer.emit_cast("zext", word, "i64") for word in operands)
            return writer.emit_binary("or", low, writer.emit_binary("shl", high, 32))
        case "word":
            shifted = writer.emit_binary("lshr", first, 32 * value.operands[1].attribute)
            return writer.emit_cast("trunc", shifted, "i32")
    return writer.emit_intrinsic(INTRINSICS[operation], first)


def _emit_vector_division(
    writer: Writer, operation: str, sign: str, dividend: Register, divisor: Register
) -> Register:
    """Processors have no vector division of integers, and one in float64 is exact for 32 bits."""
    wide = [writer.emit_cast(f"{sign}itofp", x, "double") for x in (dividend, divisor)]
    quotient = writer.emit_cast(f"fpto{sign}i", writer.emit_binary("fdiv", *wide), dividend.element)
    if operation == "div":
        return quotient
    return writer.emit_binary("sub", dividend, writer.emit_binary("mul", quotient, divisor))


def _emit_conversion(writer: Writer, value: Value, operand: Register) -> Register:
    (source,), element = value.operands, get_element_type(value.dtype)
    is_wider = value.dtype.itemsize > source.dtype.itemsize or source.dtype.kind == "b"
    if element == operand.element:
        return operand
    if source.dtype.kind == value.dtype.kind == "f":
        return writer.emit_cast("fpext" if is_wider else "fptrunc", operand, element)
    if source.dtype.kind == "f":
        result = writer.emit_cast(
            "fptosi" if value.dtype.kind == "i" else "fptoui", operand, element
        )
        # Out of range the result is poison, which would void a later bounds check.
        return writer.emit(f"freeze {result}", *result[1:])
    if value.dtype.kind == "f":
        if source.dtype.kind == "b":
            # A direct conversion of a scalar compiles to a branch.
            return writer.emit_cast("sitofp", writer.emit_cast("zext", operand, "i32"), element)
        fits_signed = source.high < 2 ** (8 * source.dtype.itemsize - 1)
        return writer.emit_cast("sitofp" if fits_signed else "uitofp", operand, element)
    extension = "sext" if source.low < 0 else "zext"
    return writer.emit_cast(extension if is_wider else "trunc", operand, element)
