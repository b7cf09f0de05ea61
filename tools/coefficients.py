"""Generate src/math/coefficients.hpp.

    python tools/coefficients.py | clang-format > src/math/coefficients.hpp

erf and the coarse tanh are u * P(s) / Q(s) with s = u * u. P / Q interpolates f(u) / u at s = 0
and at nodes that move until the relative error peaks equally between them: the minimax fit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import mpmath as mp

mp.mp.dps = 60
STEPS = 120
STEPPED_GAIN = 1.650390625  # 15 steps reach where tanh rounds to 1, and the first entry rounds well


@dataclass(frozen=True)
class Fit:
    name: str
    function: Callable[[mp.mpf], mp.mpf]
    real: str
    limit: float  # past it, the function is within the fit's error of 1
    p_degree: int
    q_degree: int


COARSE_TANH = Fit("CoarseTanh", mp.tanh, "float", 5.25, 2, 2)
FITS = [
    Fit("Erf", mp.erf, "float", 3.875, 5, 5),
    Fit("Erf", mp.erf, "double", 5.875, 12, 13),
]

Polynomial = list[mp.mpf]  # highest power first


def interpolate(fit: Fit, nodes: list[mp.mpf]) -> tuple[Polynomial, Polynomial]:
    """Q is monic, so that its first Horner step is an addition and spares a multiplier."""
    rows, right = [], []
    for u in nodes:
        s = u * u
        ratio = fit.function(u) / u if u else mp.diff(fit.function, 0)
        rows.append(
            [s**k for k in range(fit.p_degree, -1, -1)]
            + [-ratio * s**k for k in range(fit.q_degree - 1, -1, -1)]
        )
        right.append(ratio * s**fit.q_degree)
    solution = list(mp.lu_solve(mp.matrix(rows), mp.matrix(right)))
    return solution[: fit.p_degree + 1], [mp.mpf(1), *solution[fit.p_degree + 1 :]]


def peak_error(fit: Fit, p: Polynomial, q: Polynomial, low: mp.mpf, high: mp.mpf) -> mp.mpf:
    return max(
        abs(u * mp.polyval(p, u * u) / mp.polyval(q, u * u) / fit.function(u) - 1)
        for u in mp.linspace(low, high, 11)[1:]
    )


def minimax(fit: Fit) -> tuple[Polynomial, Polynomial, mp.mpf]:
    count = fit.p_degree + fit.q_degree + 1
    gaps = [mp.mpf(1)] * count
    for _ in range(STEPS):
        edges = [fit.limit * mp.fsum(gaps[:k]) / mp.fsum(gaps) for k in range(count + 1)]
        p, q = interpolate(fit, edges[:-1])
        peaks = [peak_error(fit, p, q, low, high) for low, high in pairwise(edges)]
        gaps = [gap * peak**-0.04 for gap, peak in zip(gaps, peaks, strict=True)]
    return p, q, max(peaks)


def literals(values: Polynomial, real: str) -> str:
    digits, suffix = (9, "F") if real == "float" else (17, "")
    return ", ".join(f"{float(value):.{digits - 1}e}{suffix}" for value in values)


def print_rational(fit: Fit) -> None:
    p, q, error = minimax(fit)
    print(f"\n// Relative error before rounding: {float(error):.1e}.")
    print(f"template <> struct {fit.name}Table<{fit.real}> {{")
    print(f"static constexpr {fit.real} limit = {fit.limit};")
    print(f"static constexpr {fit.real} p[] = {{{literals(p, fit.real)}}};")
    print(f"static constexpr {fit.real} q[] = {{{literals(q[1:], fit.real)}}};\n}};")


def coarse_tanh(u: mp.mpf, offset: mp.mpf, q: Polynomial, *, fused: bool) -> mp.mpf:
    """As the kernels round it, with a fused multiply-add or without."""

    def mul_add(a: mp.mpf, b: mp.mpf, c: mp.mpf) -> mp.mpf:
        return mp.fadd(a * b if fused else mp.fmul(a, b, prec=24), c, prec=24)

    z = mul_add(u, u, offset)
    return mul_add(u, mp.fdiv(z, mul_add(mul_add(q[0], z, q[1]), z, q[2]), prec=24), u)


def print_coarse_tanh() -> None:
    """The same fit as v + v * z / Q(z), with v = gain * u and z = v * v + offset."""
    (gain, p1, p0), (_, q1, q0), error = minimax(COARSE_TANH)
    # P / (gain * Q) = 1 + slope * (s + root) / Q(s), and s = (z - offset) / gain^2.
    slope = p1 / gain - q1
    root = (p0 / gain - q0) / slope
    exact = [root * gain**2, 1 / gain**2, q1 - 2 * root, (root**2 - q1 * root + q0) * gain**2]
    offset, *q = (mp.fdiv(c, slope if i else 1, prec=24) for i, c in enumerate(exact))

    # The limit is the first float that gives exactly 1 both ways. None before it gives more.
    def values(v: mp.mpf) -> set[mp.mpf]:
        return {coarse_tanh(v, offset, q, fused=fused) for fused in (True, False)}

    def short_of_one(v: mp.mpf) -> mp.mpf:
        return v + v * (v * v + offset) / mp.polyval(q, v * v + offset) - (1 - 1e-6)

    limit = mp.fadd(mp.findroot(short_of_one, gain * COARSE_TANH.limit), 0, prec=24)
    while values(limit) != {1}:
        assert max(values(limit)) <= 1
        limit = mp.fadd(limit, 1e-30, prec=24, rounding="u")
    print(f"\n// Relative error before rounding: {float(error):.1e}.")
    print("template <> struct CoarseTanhTable<float> {")
    print(f"static constexpr double gain = {literals([gain], 'double')};")
    for name, value in (("limit", limit), ("offset", offset)):
        print(f"static constexpr float {name} = {literals([value], 'float')};")
    print(f"static constexpr float p[] = {{{literals(q, 'float')}}};\n}};")


def cotangent_fit(step: mp.mpf, terms: int) -> tuple[Polynomial, float]:
    """f / tanh(f * step) as a polynomial in f * f, for |f| <= 1/2, and its relative error."""

    def ratio(s: mp.mpf) -> mp.mpf:
        return mp.sqrt(s) / mp.tanh(mp.sqrt(s) * step)

    p, error = mp.chebyfit(ratio, [mp.mpf(10) ** -30, 0.25], terms, True)
    return p, float(error / p[-1])


def print_tanh(real: str, terms: int) -> None:
    p, error = cotangent_fit(mp.ln2 / 2, terms)
    print(f"\n// Relative error before rounding: {error:.1e}.")
    print(f"template <> struct TanhTable<{real}> {{")
    print(f"static constexpr {real} p[] = {{{literals(p, real)}}};\n}};")


def print_stepped_tanh() -> None:
    """tanh at whole steps, by the step's last five bits. Entry 0 is -0, which keeps a sign."""
    step = 1 / mp.mpf(STEPPED_GAIN)
    p, error = cotangent_fit(step, 3)
    # With the gain itself as its last term, a subnormal comes back as it was.
    error += float(abs(p[-1] * step - 1))
    p[-1] = 1 / step
    values = [-0.0, *(mp.tanh(n * step) for n in (*range(1, 16), *range(-16, 0)))]
    print(f"\n// Relative error before rounding: {error:.1e}.")
    print("template <> struct SteppedTanhTable<float> {")
    print(f"static constexpr double gain = {STEPPED_GAIN};")
    print(f"static constexpr float p[] = {{{literals(p, 'float')}}};")
    print(f"static constexpr float values[] = {{{literals(values, 'float')}}};\n}};")


def print_exp(real: str, terms: int) -> None:
    """exp(r) = 1 + r * P(r) for |r| <= ln(2) / 2, and ln(2) in two parts, the first one short."""
    reach = mp.ln2 / 2
    p, error = mp.chebyfit(lambda r: mp.expm1(r) / r if r else 1, [-reach, reach], terms, True)
    high = mp.floor(mp.ln2 * 2**12) / 2**12
    print(f"\n// Error before rounding: {float(error * reach):.1e}.")
    print(f"template <> struct ExpTable<{real}> {{")
    print(f"static constexpr {real} ln2[] = {{{literals([high, mp.ln2 - high], real)}}};")
    print(f"static constexpr {real} p[] = {{{literals([*p, mp.mpf(1)], real)}}};\n}};")


def main() -> None:
    print("// Generated by tools/coefficients.py. Highest power first; q omits its leading 1.")
    print("#pragma once\n\nnamespace dyt::math {\n")
    for name in ("CoarseTanh", "Erf", "Tanh", "SteppedTanh", "Exp"):
        print(f"template <class Real> struct {name}Table;")
    print_coarse_tanh()
    for fit in FITS:
        print_rational(fit)
    print_tanh("float", 3)
    print_tanh("double", 6)
    print_stepped_tanh()
    print_exp("float", 6)
    print_exp("double", 11)
    print("\n}  // namespace dyt::math")


if __name__ == "__main__":
    main()
