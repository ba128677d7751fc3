"""The tables of a run, each declared once, and their rows in memory. This module has the constants that they share."""

FORMAT_VERSION = 1

PARAM_PRE, PARAM_POST, GRAD, EXP_AVG, EXP_AVG_SQ = "param_pre", "param_post", "grad", "exp_avg", "exp_avg_sq"
INPUT, OUTPUT, GRAD_INPUT, GRAD_OUTPUT, LOCAL_GRAD = "input", "output", "grad_input", "grad_output", "local_grad"
RAW = "raw."  # prefixes the scope of quantised state whose numbers are codes, and not the values that they stand for
MASTER = "_master"  # follows a weight's name to name the optimizer's master copy of it
COMM_IN, COMM_OUT = "comm_in", "comm_out"
ONCE_A_STEP = PARAM_PRE, PARAM_POST, GRAD, EXP_AVG, EXP_AVG_SQ
BUILT_IN_SCOPES = frozenset({*ONCE_A_STEP, INPUT, OUTPUT, GRAD_INPUT, GRAD_OUTPUT, LOCAL_GRAD, COMM_IN, COMM_OUT})
SAMPLE = 4096  # how many elements of a tensor the signals are computed from

# The rows of a kernel's result, each 8 bytes wide.
STAT_VALUES = ("numel", "min", "max", "mean", "norm", "nans", "infs", "zeros", "checksum")
NUMEL, MIN, MAX, MEAN, NORM, NANS, INFS, ZEROS, CHECKSUM = range(9)
SIGNAL_VALUES = ("update_norm", "update_ratio", "unmoved", "sign_agreement", "adam_update_rms", "adam_grad_rms")
UPDATE_NORM, UPDATE_RATIO, UNMOVED, SIGN_AGREEMENT, ADAM_UPDATE_RMS, ADAM_GRAD_RMS = range(6)
