"""The names of primitives, alone and in the groups that gradkit's passes ask about.

A pass writes `eqn in kinds.DOT`, and never reads a primitive's name. So when JAX renames or
replaces a primitive, this table is the one place to change, and its test says which line.
"""

from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Primitive, primitives

from gradkit._jaxpr._compat.conventions import name_of


@dataclass(frozen=True)
class Kind:
    """A set of primitives. `|` and `-` combine sets, and `in` takes an equation, a name or None."""

    names: frozenset[str]

    def __contains__(self, eqn: JaxprEqn | str | None) -> bool:
        return eqn is not None and (eqn if isinstance(eqn, str) else name_of(eqn)) in self.names

    def __or__(self, other: "Kind") -> "Kind":
        return Kind(self.names | other.names)

    def __sub__(self, other: "Kind") -> "Kind":
        return Kind(self.names - other.names)


def _kind(names: str) -> Kind:
    return Kind(frozenset(names.split()))


# Calls and control flow. `control_flow` describes their parameters.
JIT = _kind("jit")
PLAIN_CALLS = JIT | _kind("closed_call eval_jaxpr")
CHECKPOINT = _kind("remat2")
CUSTOM_JVP = _kind("custom_jvp_call")
CUSTOM_VJP = _kind("custom_vjp_call")
# What forward mode makes of a `custom_vjp`. It can be transposed, but not run.
CUSTOM_LIN = _kind("custom_lin")
CUSTOM_CALLS = CUSTOM_JVP | CUSTOM_VJP
LAX_SCAN = _kind("scan")
GRADKIT_SCAN = _kind("gradkit_scan")
SCAN3 = _kind("Scan3")
SCANS = LAX_SCAN | GRADKIT_SCAN | SCAN3
LAX_WHILE = _kind("while")
GRADKIT_WHILE = _kind("gradkit_while")
WHILE = LAX_WHILE | GRADKIT_WHILE
LOOPS = SCANS | WHILE
COND = _kind("cond")
PLATFORM_INDEX = _kind("platform_index")
LINEAR_SOLVE = _kind("custom_linear_solve")
LINEAR_CALL = _kind("linear_call")
SHARD_MAP = _kind("shard_map")
CUSTOM_VMAP = _kind("custom_vmap_call")

# Arithmetic.
ADD = _kind("add")
ADDS = ADD | _kind("add_any")
SUB = _kind("sub")
MUL = _kind("mul")
DIV = _kind("div")
NEG = _kind("neg")
ABS = _kind("abs")
SQUARE = _kind("square")
ONE_MINUS_SQUARE = _kind("one_minus_square")
POLYNOMIAL = _kind("polynomial")
MULTIPLY_ADD = _kind("fmuladd")
ROUND = _kind("round")
COMPLEX = _kind("complex")
CONJ = _kind("conj")
REAL = _kind("real")
IMAG = _kind("imag")
MAX_MIN = _kind("max min")
CLAMP = _kind("clamp")
INTEGER_POW = _kind("integer_pow")
CAST = _kind("convert_element_type")
REDUCE_PRECISION = _kind("reduce_precision")
BITCAST = _kind("bitcast_convert_type")
SELECT = _kind("select_n")
EQUAL = _kind("eq")
UNEQUAL = _kind("ne")
COMPARISONS = EQUAL | UNEQUAL | _kind("ge gt is_finite le lt")
# Elementwise, without parameters, and named as the function of `jax.lax` that binds each.
SCALAR_OPERATIONS = _kind(
    "abs acos acosh and asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1"
    " floor log log1p log2 logistic max min neg not or pow rem rsqrt shift_left"
    " shift_right_arithmetic shift_right_logical sign sin sinh sqrt tan tanh xor"
)
ARITHMETIC = _kind(
    "abs acos acosh add add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp"
    " complex conj convert_element_type cos cosh digamma div erf erf_inv erfc exp exp2 expm1 floor"
    " igamma igammac imag integer_pow lgamma log log1p logistic max min mul name neg nextafter"
    " polygamma pow real reduce_precision rem round rsqrt sign sin sinh sqrt square sub tan tanh"
    " zeta"
)
ELEMENTWISE = ARITHMETIC | _kind(
    "and bitcast_convert_type copy eq ge gt is_finite le lt ne not or pvary reshard select_n"
    " sharding_constraint shift_left shift_right_arithmetic shift_right_logical stop_gradient xor"
)

# These take several times as long as an addition.
TRANSCENDENTAL = _kind(
    "acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 log log1p"
    " logistic pow rem sin sinh tan tanh"
)

# Functions by the way in which they make a NaN or an infinity.
SQRT = _kind("sqrt")
CBRT = _kind("cbrt")
ROOTS = SQRT | CBRT | _kind("pow rsqrt")
LOG = _kind("log")
LOGS = LOG | _kind("log1p")
EXP = _kind("exp")
EXPS = EXP | _kind("exp2 expm1")
ATAN2 = _kind("atan2")
DIVISIONS = DIV | INTEGER_POW | _kind("rem")
ON_UNIT_INTERVAL = _kind("acos asin atanh erf_inv")
GROWING = EXPS | _kind(
    "add add_any conv_general_dilated cosh cumprod cumsum dot_general integer_pow mul pow"
    " reduce_prod reduce_sum scatter-add sinh square sub"
)

# Products, reductions and linear algebra.
DOT = _kind("dot_general")
CONV = _kind("conv_general_dilated")
PRODUCTS = DOT | CONV
REDUCE_SUM = _kind("reduce_sum")
REDUCE_MAX_MIN = _kind("reduce_max reduce_min")
NUMERIC_REDUCTIONS = REDUCE_SUM | REDUCE_MAX_MIN | _kind("reduce_prod")
PLAIN_REDUCTIONS = NUMERIC_REDUCTIONS | _kind("reduce_and reduce_or reduce_xor")
ARGMAX = _kind("argmax")
ARGMIN = _kind("argmin")
REDUCTIONS = PLAIN_REDUCTIONS | ARGMAX | ARGMIN
CUMULATIVE_MAX_MIN = _kind("cummax cummin")
CUMULATIVE_SUM = _kind("cumsum")
RUNNING_TOTALS = CUMULATIVE_MAX_MIN | CUMULATIVE_SUM | _kind("cumprod")
CUMULATIVE = RUNNING_TOTALS | _kind("cumlogsumexp")
SORT = _kind("sort")
TOP_K = _kind("top_k")
CHOLESKY = _kind("cholesky")
LU = _kind("lu")
TRIANGULAR_SOLVE = _kind("triangular_solve")
ELIMINATIONS = LU | TRIANGULAR_SOLVE
SPECTRAL = _kind("eigh svd")
ITERATIVE = SPECTRAL | _kind("eig schur")
MATRIX_FUNCTIONS = CHOLESKY | ELIMINATIONS | SPECTRAL | _kind("eig qr")

# Shapes and indexing.
BROADCAST = _kind("broadcast_in_dim")
RESHAPE = _kind("reshape")
SQUEEZE = _kind("squeeze")
TRANSPOSE = _kind("transpose")
REVERSE = _kind("rev")
CONCATENATE = _kind("concatenate")
SPLIT = _kind("split")
STACK = _kind("stack")
UNSTACK = _kind("unstack")
TILE = _kind("tile")
IOTA = _kind("iota")
EMPTY = _kind("empty empty2")
PAD = _kind("pad")
SLICE = _kind("slice")
DYNAMIC_SLICE = _kind("dynamic_slice")
DYNAMIC_UPDATE_SLICE = _kind("dynamic_update_slice")
GATHER = _kind("gather")
SCATTER_SET = _kind("scatter")
SCATTER_ADD = _kind("scatter-add")
SCATTERS = SCATTER_SET | SCATTER_ADD | _kind("scatter-max scatter-min scatter-mul scatter-sub")
COPY = _kind("copy")
CHECKPOINT_NAME = _kind("name")
STOP_GRADIENT = _kind("stop_gradient")
BARRIER = _kind("optimization_barrier")
# These only present the same numbers differently, so XLA folds them into their readers.
VIEWS = BROADCAST | RESHAPE | SQUEEZE | TRANSPOSE | IOTA
# Each element of a result is an element of a floating-point operand.
DATA_MOVEMENT = _kind(
    "broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice pad reshape rev select_n"
    " slice split squeeze stack stop_gradient tile transpose unstack"
)
COMPLEX_PARTS = CONJ | IMAG | REAL
# Linear in their floating-point operands together. Integer operands only choose among those.
JOINTLY_LINEAR = _kind(
    "add add_any broadcast_in_dim complex concatenate convert_element_type copy"
    " dynamic_update_slice neg pad pvary reshape scatter scatter-add select_n slice squeeze stack"
    " sub transpose"
)

# These give zeros from zeros.
KEEP_ZEROS = BROADCAST | CAST | _kind("pvary")

# Devices.
DEVICE_PUT = _kind("device_put")
PVARY = _kind("pvary")
RESHARDS = _kind("reshard sharding_constraint")
PSUM = _kind("psum psum_invariant")
COLLECTIVES = PSUM | _kind("all_gather all_to_all pmax pmin ppermute ragged_all_to_all")

# Random numbers, state and effects.
KEY_WRAPS = _kind("random_unwrap random_wrap")
RANDOM = KEY_WRAPS | _kind("random_bits random_fold_in random_split")
# These give other numbers under `vmap` than on one example at a time, or may.
UNMAPPABLE_RANDOM = _kind("random_gamma rng_bit_generator")
# This gives other numbers at each call, although JAX lists no effect for it.
STATEFUL = _kind("rng_uniform")
REFERENCE_WRITES = _kind("addupdate swap")
REFERENCE_ACCESSES = REFERENCE_WRITES | _kind("get")
PRINTS = _kind("debug_callback debug_print")
CALLBACKS = PRINTS | _kind("buffer_callback io_callback pure_callback")

# gradkit's own primitives, for the passes in other packages than the ones that define them.
ATTACH = _kind("gradkit_attach")
OUTSIDE_CODE = (CALLBACKS - PRINTS) | _kind("ffi_call")
SEALED = _kind("gradkit_sealed")
TAP = _kind("gradkit_tap")
ZEROS = _kind("gradkit_zeros")
HOST_CALL = _kind("gradkit_host")
SPMM = _kind("gradkit_product")
SDDMM = _kind("gradkit_sample")
SPMM_PULLBACK = _kind("gradkit_product_pullback")
WINNING_TERMS = _kind("gradkit_winning_terms")

# Their results have the values of their first operands.
IDENTITIES = BARRIER | CHECKPOINT_NAME | COPY | PVARY | STOP_GRADIENT
# Cheaper to compute again than to store and load.
CHEAP = VIEWS | _kind(
    "abs add add_any concatenate conj convert_element_type copy div integer_pow logistic max min"
    " mul neg one_minus_square pad rev select_n slice split square stop_gradient sub tanh"
)
# Pure, and the same under `vmap` as on one example at a time.
VECTORISABLE = CHEAP | _kind(
    "acos acosh and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp"
    " complex cos cosh cummax cummin cumlogsumexp cumprod cumsum digamma dot_general dynamic_slice"
    " dynamic_update_slice eq erf erf_inv erfc exp exp2 expm1 floor gather ge gt imag is_finite le"
    " lgamma log log1p lt name ne nextafter not or pow real reduce_and reduce_max reduce_min"
    " reduce_or reduce_precision reduce_prod reduce_sum rem round rsqrt scatter-add shift_left"
    " shift_right_arithmetic shift_right_logical sign sin sinh sqrt stack tan tile unstack xor"
)
# These only mark, scale or multiply their operands, or tell the platform.
HARMLESS = (
    ATTACH
    | PLATFORM_INDEX
    | POLYNOMIAL
    | MULTIPLY_ADD
    | SEALED
    | SPMM_PULLBACK
    | ZEROS
    | _kind("gradkit_detach gradkit_not_linear gradkit_reverse_only")
)
# These depend on their operands alone, provided that any programs in them do. Callbacks, foreign
# calls and other libraries' primitives are not among them.
PURE = (
    Kind(frozenset(x.name for x in vars(primitives).values() if isinstance(x, Primitive)))
    | VECTORISABLE
    | RANDOM
    | BARRIER
    | PVARY
    | EMPTY
    | SPMM
    | SDDMM
    | WINNING_TERMS
    | _kind("gradkit_extrema gradkit_filled_product")
    | GRADKIT_SCAN
    | GRADKIT_WHILE
) - STATEFUL
