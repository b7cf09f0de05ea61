// The layer's arithmetic over one block, for any squash S, element type E and axis A.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/elements.hpp"
#include "cpu/kernels.hpp"
#include "cpu/sweep.hpp"

namespace dyt::DYT_TARGET {

// A shift takes registers that these loops lack, so a layer without one has loops of its own.
template <class S, class E, cpu::Axis A, cpu::Inner I>
struct Loops {
  using T = typename E::Stored;
  using Real = typename E::Real;
  using D = TagOf<E>;
  using V = VecOf<E>;
  using Pair = PairOf<Real>;
  template <bool kSuits, class Variant, class Otherwise>
  using Prefer = std::conditional_t<kSuits && !std::is_void_v<Variant>, Variant, Otherwise>;
  using Exact = Prefer<std::is_same_v<Real, float>, typename S::Stepped, S>;
  using Forward = Prefer<std::is_same_v<E, Bfloat16>, typename S::Coarse, Exact>;
  // Arithmetic is the limit with 16-bit elements, and in backward with narrow vectors.
  static constexpr int kForwardLag = sizeof(T) == 2 ? 8 : 1;
  static constexpr int kBackwardLag = sizeof(T) == 2 || sizeof(V) < 64 ? 4 : 1;

  DYT_INLINE static const T* row_of(cpu::Plane<const void> plane, std::int64_t row) {
    return static_cast<const T*>(plane.data) + row * plane.stride;
  }
  DYT_INLINE static T* row_of(cpu::Plane<void> plane, std::int64_t row) {
    return static_cast<T*>(plane.data) + row * plane.stride;
  }

  // One row's view of the weight or the bias.
  struct Parameter {
    const Real* values;
    V repeated;

    DYT_INLINE Parameter(const void* data, std::int64_t row)
        : values(static_cast<const Real*>(data)),
          repeated(Set(D(), A == cpu::kAlongRows ? values[row] : 0)) {}
    template <class Access>
    DYT_INLINE Pair at(Access access, std::int64_t column) const {
      if constexpr (A == cpu::kAlongRows) return {repeated, repeated};
      return access.load(Native<Real>(), values + column);
    }
  };

  // Whether each row of the block has its own alpha and shift.
  DYT_INLINE static bool differs_by_row(const cpu::Block& block) {
    return A == cpu::kAlongRows && I == cpu::kShifted && block.alphas != nullptr;
  }

  // x to the argument of the squash Q.
  template <class Q>
  class Argument {
   public:
    DYT_INLINE explicit Argument(const cpu::Block& block)
        : alphas_(static_cast<const Real*>(block.alphas)),
          shifts_(static_cast<const Real*>(block.shifts)) {
      set(block.alpha, block.shift);
    }
    DYT_INLINE void move_to(std::int64_t row) { set(alphas_[row], shifts_[row]); }

    template <class Access>
    DYT_INLINE Pair alpha(Access access, std::int64_t column) const {
      if constexpr (I == cpu::kPerChannel) return access.load(Native<Real>(), alphas_ + column);
      return {alpha_, alpha_};
    }

    template <class Access>
    DYT_INLINE Pair operator()(Access access, std::int64_t column, Pair x) const {
      if constexpr (I == cpu::kScaled) return {Mul(slope_, x[0]), Mul(slope_, x[1])};
      if constexpr (I == cpu::kShifted) {
        return {MulAdd(slope_, x[0], offset_), MulAdd(slope_, x[1], offset_)};
      }
      // The gain is applied here, so that the parameters can be read where they lie.
      const V gain = Set(D(), static_cast<Real>(Q::kGain));
      const Pair a = alpha(access, column);
      const Pair s = access.load(Native<Real>(), shifts_ + column);
      const Pair u{MulAdd(a[0], x[0], s[0]), MulAdd(a[1], x[1], s[1])};
      return Q::kGain == 1 ? u : Pair{Mul(gain, u[0]), Mul(gain, u[1])};
    }

   private:
    DYT_INLINE void set(double alpha, double shift) {
      alpha_ = Set(D(), static_cast<Real>(alpha));
      slope_ = Set(D(), static_cast<Real>(alpha * Q::kGain));
      offset_ = Set(D(), static_cast<Real>(shift * Q::kGain));
    }

    const Real* alphas_;
    const Real* shifts_;
    V alpha_;
    V slope_;
    V offset_;
  };

  // sums += a * b, or with no b, sums += a. The sums are padded to whole steps.
  DYT_INLINE static void accumulate(Real* sums, Pair a, Pair b) {
    const Pair old = Whole().load(Native<Real>(), sums);
    Whole().store(Native<Real>(), {MulAdd(a[0], b[0], old[0]), MulAdd(a[1], b[1], old[1])}, sums);
  }
  DYT_INLINE static void accumulate(Real* sums, Pair a) {
    const Pair old = Whole().load(Native<Real>(), sums);
    Whole().store(Native<Real>(), {Add(a[0], old[0]), Add(a[1], old[1])}, sums);
  }

  template <class Q>
  DYT_INLINE static Pair squash(Pair u) {
    return {Q::value(D(), u[0]), Q::value(D(), u[1])};
  }

  template <bool kAdd>
  static void forward(const cpu::Block& shared) {
    const cpu::Block block = shared;  // a copy, which no store can alias
    Argument<Forward> argument(block);
    // Small images are mostly tail. Where channels lie end to end, a whole step may run into the
    // next one, which then overwrites it.
    const bool overrun = A == cpu::kAlongRows && !kAdd && !block.stream &&
                         block.out.data != block.x.data && block.columns >= kStep<E> &&
                         block.out.stride == block.columns;
    const std::int64_t padded =
        overrun ? (block.columns + kStep<E> - 1) & -kStep<E> : block.columns;
    for (std::int64_t row = 0; row < block.rows; ++row) {
      const T* x = row_of(block.x, row);
      const T* residual = row_of(block.other, row);
      T* y = row_of(block.out, row);
      T* sum = row_of(block.sum, row);
      const Parameter weight(block.weight, row);
      const Parameter bias(block.bias, row);
      if (differs_by_row(block)) argument.move_to(row);

      const auto read = [&](auto access, std::int64_t i) DYT_INLINE_LAMBDA {
        prefetch<E>(x + i, block.x.ahead);
        const Pair v = access.load(E(), x + i);
        if constexpr (!kAdd) return argument(access, i, v);
        prefetch<E>(residual + i, block.other.ahead);
        const Pair added = access.load(E(), residual + i);
        return Pair{Add(v[0], added[0]), Add(v[1], added[1])};
      };
      const auto start = [&](auto access, std::int64_t i, Pair v) DYT_INLINE_LAMBDA {
        if constexpr (!kAdd) return squash<Forward>(v);
        // y is the DyT of the sum as it was rounded.
        return argument(access, i, access.store(E(), v, sum + i));
      };
      const auto finish = [&](auto access, std::int64_t i, Pair started) DYT_INLINE_LAMBDA {
        const Pair t = kAdd ? squash<Forward>(started) : started;
        const Pair w = weight.at(access, i);
        const Pair b = bias.at(access, i);
        access.store(E(), {MulAdd(w[0], t[0], b[0]), MulAdd(w[1], t[1], b[1])}, y + i);
      };
      sweep<E, kForwardLag>(row + 1 < block.rows ? padded : block.columns, block.stream, read,
                            start, finish);
    }
    if (block.stream) FlushStream();
  }

  static void backward(const cpu::Block& shared, cpu::Sums& sums) {
    const cpu::Block block = shared;
    Argument<Exact> argument(block);
    auto* dalphas = static_cast<Real*>(sums.alphas);
    auto* dshifts = static_cast<Real*>(sums.shifts);
    auto* dweight = static_cast<Real*>(sums.weight);
    auto* dbias = static_cast<Real*>(sums.bias);
    V dalpha = Zero(D());
    V dshift = Zero(D());
    for (std::int64_t row = 0; row < block.rows; ++row) {
      const T* x = row_of(block.x, row);
      const T* dy = row_of(block.other, row);
      T* dx = row_of(block.out, row);
      // With two streams to read, the stores would wait for their lines. Streamed ones need none.
      const T* written = block.stream ? x : dx;
      const Parameter weight(block.weight, row);
      if (differs_by_row(block)) argument.move_to(row);
      // Short sums, added up a row at a time, lose less to rounding than one long one.
      V row_dalpha = Zero(D());
      V row_dshift = Zero(D());
      V row_dweight = Zero(D());
      V row_dbias = Zero(D());

      const auto read = [&](auto access, std::int64_t i) DYT_INLINE_LAMBDA {
        prefetch<E>(x + i, block.x.ahead);
        prefetch<E>(dy + i, block.other.ahead);
        prefetch<E>(written + i, block.out.ahead);
        return argument(access, i, access.load(E(), x + i));
      };
      const auto start = [](auto, std::int64_t, Pair u)
                             DYT_INLINE_LAMBDA { return squash<Exact>(u); };
      const auto finish = [&](auto access, std::int64_t i, Pair t) DYT_INLINE_LAMBDA {
        const Pair v = access.load(E(), x + i);
        const Pair g = access.load(E(), dy + i);
        const Pair w = weight.at(access, i);
        const Pair u = argument(access, i, v);
        const auto through = [&](int k) DYT_INLINE_LAMBDA {
          const V du = Mul(Mul(g[k], w[k]), Exact::slope(D(), u[k], t[k]));
          if constexpr (I != cpu::kPerChannel) row_dalpha = MulAdd(du, v[k], row_dalpha);
          return du;
        };
        const Pair du{through(0), through(1)};
        if constexpr (I == cpu::kShifted) row_dshift = Add(Add(row_dshift, du[0]), du[1]);
        if constexpr (I == cpu::kPerChannel) {
          accumulate(dalphas + i, du, v);
          accumulate(dshifts + i, du);
        }
        if constexpr (A == cpu::kAlongRows) {
          row_dweight = MulAdd(g[1], t[1], MulAdd(g[0], t[0], row_dweight));
          row_dbias = Add(row_dbias, Add(g[0], g[1]));
        } else {
          accumulate(dweight + i, g, t);
          accumulate(dbias + i, g);
        }
        const Pair alpha = argument.alpha(access, i);
        access.store(E(), {Mul(alpha[0], du[0]), Mul(alpha[1], du[1])}, dx + i);
      };
      sweep<E, kBackwardLag>(block.columns, block.stream, read, start, finish);

      dalpha = Add(dalpha, row_dalpha);
      dshift = Add(dshift, row_dshift);
      if constexpr (A == cpu::kAlongRows) {
        dweight[row] += Total(D(), row_dweight);
        dbias[row] += Total(D(), row_dbias);
      }
      if (differs_by_row(block)) {
        dalphas[row] += Total(D(), row_dalpha);
        dshifts[row] += Total(D(), row_dshift);
      }
    }
    sums.alpha += Total(D(), dalpha);
    sums.shift += Total(D(), dshift);
    if (block.stream) FlushStream();
  }
};

template <class Real>
void drain(void* from, double* __restrict to, std::int64_t count) {
  auto* __restrict values = static_cast<Real*>(from);
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    to[i] += values[i];
    values[i] = 0;
  }
}

inline void add(const float* x, const float* residual, float* sum, std::int64_t count) {
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) sum[i] = x[i] + residual[i];
}

template <class From, class To>
void convert(const void* from, void* to, std::int64_t count) {
  const auto* source = static_cast<const typename From::Stored*>(from);
  auto* target = static_cast<typename To::Stored*>(to);
  const auto move = [&](auto access, std::int64_t i) DYT_INLINE_LAMBDA {
    access.store(To(), access.load(From(), source + i), target + i);
  };
  const std::int64_t end = count & -kStep<From>;
  for (std::int64_t i = 0; i < end; i += kStep<From>) move(Whole(), i);
  if (end < count) move(Partial{count - end}, end);
}

}  // namespace dyt::DYT_TARGET
