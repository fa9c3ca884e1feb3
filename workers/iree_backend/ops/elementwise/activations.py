"""The activation functions of neural networks."""

import math

import onnx_ir as ir

from workers.iree_backend.kernels.writing.terms import Term, apply
from workers.iree_backend.mlir import functions
from workers.iree_backend.mlir.elements import BOOL, FLOAT
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ops.elementwise.arithmetic import clipped
from workers.iree_backend.ops.elementwise.casts import cast
from workers.iree_backend.ops.elementwise.transcendental import in_float64
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.formulas import Formula, plain
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import AsTerm, KernelSite, unary
from workers.iree_backend.ways.objections import first_lacking
from workers.iree_backend.ways.rewrites import Composite, FunctionBody, Replacement, RewriteSite
from workers.iree_backend.ways.site import Site


def _leaky(x: Term, slope: Term | float) -> Term:
    return apply("select", apply("olt", x, 0, result=BOOL), x * slope, x)


def _gelu_term(site: KernelSite) -> Term:
    x = site.real(0)
    if site.attribute("approximate") == "tanh":
        return x * 0.5 * (apply("tanh", x * (x * x * 0.044715 + 1) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _hard_sigmoid_term(site: KernelSite) -> Term:
    return clipped(site.real(0) * site.attribute("alpha", 0.2) + site.attribute("beta", 0.5), 0, 1)


def _gelu(site: RewriteSite, x: ir.Value, *, approximate: bool) -> ir.Value:
    op, wide = site.op, site.widened(x)
    if approximate:
        cubic = op("Mul", wide, op("Add", op("Mul", op("Mul", wide, wide), 0.044715), 1))
        step = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        step = op("Erf", op("Mul", wide, math.sqrt(0.5)))
    return site.cast(op("Mul", op("Mul", wide, 0.5), op("Add", step, 1)), site.dtype(x))


def _quick_gelu(site: RewriteSite) -> Replacement:
    gate = site.op("Sigmoid", site.op("Mul", site[0], site.attribute("alpha", 1.702)))
    return site.op("Mul", site[0], gate)


def _shrink(site: Site, x: Value) -> Value:
    wide = x if x.is_float else x.to(FLOAT)
    bias, reach = site.attribute("bias", 0.0), site.attribute("lambd", 0.5)
    return cast(site, (wide < -reach).choose(wide + bias, (wide > reach).choose(wide - bias, 0)))


def _hard_sigmoid(x: Value, slope: float, middle: float) -> Value:
    return (x * slope + middle).minimum(1).maximum(0)


def _elu(x: Value, depth: float, width: float = 1) -> Value:
    return (x < 0).choose(functions.expm1(x / width) * depth, x)


def _selu(site: Site, x: Value) -> Value:
    return _elu(x, site.attribute("alpha", 1.6732632)) * float(site.attribute("gamma", 1.050701))


ENTRIES = {
    "Celu": Entry(
        Formula(lambda site, x: _elu(x, site.attribute("alpha", 1.0), site.attribute("alpha", 1.0)))
    ),
    "Elu": Entry(Formula(lambda site, x: _elu(x, site.attribute("alpha", 1.0)))),
    "GeGLU": Entry(Iree()),
    "Gelu": Entry(AsTerm(_gelu_term), Iree(), refusal=in_float64),
    "HardSigmoid": Entry(
        AsTerm(_hard_sigmoid_term),
        Formula(lambda site, x: _hard_sigmoid(x, site.attribute("alpha", 0.2), site.attribute("beta", 0.5))),
    ),
    "HardSwish": Entry(
        AsTerm(lambda site: site.real(0) * clipped(site.real(0) * (1 / 6) + 0.5, 0, 1)),
        Formula(plain(lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5))),
    ),
    "LeakyRelu": Entry(
        AsTerm(lambda site: _leaky(site.real(0), site.attribute("alpha", 0.01))),
        Formula(lambda site, x: (x < 0).choose(x * site.attribute("alpha", 0.01), x)),
    ),
    "Mish": Entry(Formula(plain(lambda x: x * functions.softplus(x).apply("math.tanh"))), refusal=in_float64),
    "PRelu": Entry(
        AsTerm(lambda site: _leaky(site.real(0), site.real(1))),
        Formula(plain(lambda x, slope: (x < 0).choose(x * slope, x))),
    ),
    "Relu": Entry(
        AsTerm(lambda site: apply("above", site.real(0), 0)), Formula(plain(lambda x: (x < 0).choose(0, x)))
    ),
    "Selu": Entry(Formula(_selu)),
    "Shrink": Entry(Formula(_shrink)),
    "Sigmoid": Entry(AsTerm(unary("sigmoid")), Iree()),
    "Softplus": Entry(AsTerm(unary("softplus")), Formula(plain(functions.softplus))),
    "Softsign": Entry(Formula(plain(lambda x: x / (abs(x) + 1)))),
    "SwiGLU": Entry(Iree()),
    "Swish": Entry(FunctionBody(), Iree()),
    "ThresholdedRelu": Entry(Formula(lambda site, x: (x > site.attribute("alpha", 1.0)).choose(x, 0))),
    "com.microsoft::BiasGelu": Entry(
        Composite(lambda site: _gelu(site, site.biased(site[0], 1), approximate=False))
    ),
    "com.microsoft::FastGelu": Entry(
        Composite(lambda site: _gelu(site, site.biased(site[0], 1), approximate=True))
    ),
    "com.microsoft::GatedAdd": Entry(
        Composite(lambda site: site.op("Add", site[0], site.op("Mul", site[1], site[2]))),
        refusal=lambda site: first_lacking(site, {"a projection of its gate": site.has(3)}),
    ),
    "com.microsoft::Gelu": Entry(Composite(lambda site: _gelu(site, site[0], approximate=False))),
    "com.microsoft::QuickGelu": Entry(Composite(_quick_gelu)),
}
