def refusal(op, spec, operands):
    return "the kernels are not built"
