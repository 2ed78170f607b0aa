// Layer and RMS norm over the last axes: x is (problems, rows, width).
// A row comes from memory once, and from the cache for its second pass.
#include "chunks.h"
#include "formulas.h"
#include "loops.h"

namespace jaxnorm {
namespace {

template <class In, class Out, bool Center>
struct Rows {
  using T = Wide<In>;
  using V = Vec<T>;

  explicit Rows(const Call& call)
      : options(call),
        problems(call.sizes[0]),
        rows(problems * call.sizes[1]),
        width(call.sizes[2]),
        inverse_width(1.0 / width),
        chunks(call, call.sizes[1], width, 1),
        x(call.data<const In>("x", rows * width)),
        scale(in_lane_order(call, "scale", scale_copy)) {}

  Parameter<T> in_lane_order(const Call& call, const char* name, std::vector<T>& copy) const {
    const Parameter<T> given = call.parameter<T>(name, problems, width);
    if (!kIsPaired<In>) return given;
    copy.assign(given[0], given[problems - 1] + width);
    to_lane_order<In>(copy.data(), copy.size());
    return {copy.data(), given.stride};
  }

  static V centred(V values, T mean) { return Center ? values - mean : values; }

  const NormOptions options;
  const Index problems, rows, width;
  const double inverse_width;
  const Chunks chunks;
  const In* const x;
  std::vector<T> scale_copy, bias_copy;
  const Parameter<T> scale;
};

template <class In, class Out, bool Center>
struct Forward : Rows<In, Out, Center> {
  using Base = Rows<In, Out, Center>;
  using Base::centred, Base::chunks, Base::rows, Base::width;
  using T = Wide<In>;

  explicit Forward(const Call& call)
      : Base(call),
        bias(this->in_lane_order(call, "bias", this->bias_copy)),
        residual(call.optional<const In>("residual", rows * width)),
        total(residual ? call.data<In>("total", rows * width) : nullptr),
        y(call.sink<Out>("y", width)),
        mean(call.data<T>("mean", rows)),
        var(call.data<T>("var", rows)) {}

  void run(const Call& call) const {
    call.threads.run(chunks.count(), [&](Index chunk, Index) { run_chunk(chunk); });
  }

  // Narrow rows go in blocks, so that the latency of one row's statistics hides behind the next.
  HOT_LOOPS void run_chunk(Index chunk) const {
    const Index problem = chunks.problem(chunk), end = chunks.end(chunk);
    const In* const source = residual ? total : this->x;
    for (Index first = chunks.begin(chunk); first < end; first += block) {
      const Index count = std::min(block, end - first);
      if (residual) add_residual(first * width, count * width);
      T rstd[kMostRows];
      for (Index row = first; row < first + count; ++row) {
        const Moments moments = measure(source + row * width);
        mean[row] = moments.mean;
        var[row] = moments.var;
      }
      for (Index i = 0; i < count; ++i) rstd[i] = this->options.inverse_deviation(var[first + i]);
      for (Index i = 0, row = first; i < count; ++i, ++row) {
        apply(source + row * width, y + row * width, mean[row], rstd[i], this->scale[problem],
              bias[problem]);
      }
    }
  }

  void add_residual(Index offset, Index n) const {
    const In *a = this->x + offset, *b = residual + offset;
    In* const sum = total + offset;
    for_vectors<In, 2>(n,
                       [&](auto at) { at.store(sum, round_to_even<In>(at.load(a) + at.load(b))); });
  }

  // One pass about the first value. If that was far out and bits cancelled, one about the mean.
  Moments measure(const In* row) const {
    using Plain = std::conditional_t<kIsPaired<In>, BFloat16, In>;
    const AtEnd<T> start{std::min(width, kLanes<T>), 0};
    T pilot = Center ? start.load(reinterpret_cast<const Plain*>(row))[0] : 0;
    for (bool last = !Center;; last = true) {
      const auto sums = sum_vectors<In, 2, kIsPaired<In> ? 2 : 4>(width, [&](auto at, auto* sums) {
        const auto d = at.fresh(centred(at.load(row), pilot));
        if constexpr (Center) sums[0] += d;
        sums[1] += d * d;
      });
      const Moments moments(pilot, sums[0], sums[1], this->inverse_width);
      if (last || moments.shift * moments.shift <= 8 * moments.var) return moments;
      pilot = moments.mean;
    }
  }

  void apply(const In* row, Sink<Out> out, T mean, T rstd, const T* scale, const T* bias) const {
    const Index ahead = block * width;
    for_vectors<In, 4>(width, [&](auto at) {
      at.prefetch(row, ahead);

      const auto scaled = centred(at.load(row), mean) * rstd * at.load(scale);
      at.store(out, Center ? scaled + at.load(bias) : scaled);
    });
  }

  static constexpr Index kMostRows = 16;
  const Index block = std::clamp<Index>(1024 / width, 1, kMostRows);
  const Parameter<T> bias;
  const In* const residual;
  In* const total;
  const Sink<Out> y;
  T *const mean, *const var;
};

template <class In, class Out, bool Center>
struct Backward : Rows<In, Out, Center> {
  using Base = Rows<In, Out, Center>;
  using Base::centred, Base::chunks, Base::rows, Base::width;
  using T = Wide<In>;
  using V = Vec<T>;

  explicit Backward(const Call& call)
      : Base(call),
        dy(call.data<const Out>("dy", rows * width)),
        dtotal(call.optional<const In>("dtotal", rows * width)),
        mean(call.data<const T>("mean", rows)),
        var(call.data<const T>("var", rows)),
        dx(call.sink<In>("dx", width)) {}

  void run(const Call& call) const {
    sum_parameter_grads<T>(call, chunks, width, [&](Index chunk, Index, T* dscale, T* dbias) {
      run_chunk(chunk, dscale, dbias);
    });
    const Index n = this->problems * width;
    for (const char* name : {"dscale", "dbias"}) from_lane_order<In>(call.data<T>(name, n), n);
  }

  // Rows go in pairs, which halves the traffic to the parameters' gradients.
  HOT_LOOPS void run_chunk(Index chunk, T* dscale, T* dbias) const {
    const T* const scale = this->scale[chunks.problem(chunk)];
    const Index end = chunks.end(chunk);
    Index row = chunks.begin(chunk);
    for (; row + 2 <= end; row += 2) run_rows<2>(row, scale, dscale, dbias);
    if (row < end) run_rows<1>(row, scale, dscale, dbias);
  }

  template <int R>
  void run_rows(Index first, const T* scale, T* dscale, T* dbias) const {
    const Index n = width;
    const In* const x = this->x + first * n;
    const Out* const dy = this->dy + first * n;
    T mean[R], rstd[R];
    for (int r = 0; r < R; ++r) {
      mean[r] = this->mean[first + r];
      rstd[r] = this->options.inverse_deviation(var[first + r]);
    }
    const auto sums = sum_vectors<In, 2 * R, 1>(n, [&](auto at, V* sums) {
      const V gamma = at.load(scale);
      V to_scale = at.load(dscale), to_bias = Center ? at.load(dbias) : V{};
      for (int r = 0; r < R; ++r) {
        const V dz = at.fresh(at.load(dy + r * n));
        const V moved = at.fresh(dz * centred(at.load(x + r * n), mean[r]));
        if constexpr (Center) sums[2 * r] += dz * gamma;
        sums[2 * r + 1] += moved * gamma;
        to_scale += moved * rstd[r];
        to_bias += dz;
      }
      at.store(dscale, to_scale);
      if constexpr (Center) at.store(dbias, to_bias);
    });
    for (int r = 0; r < R; ++r) {
      const Backflow<T> flow(rstd[r], sums[2 * r] * this->inverse_width,
                             sums[2 * r + 1] * this->inverse_width * rstd[r], Center);
      dtotal ? input_grad<true>(first + r, mean[r], rstd[r], flow, scale)
             : input_grad<false>(first + r, mean[r], rstd[r], flow, scale);
    }
  }

  template <bool Residual>
  void input_grad(Index row, T mean, T rstd, Backflow<T> flow, const T* scale) const {
    const In *x = this->x + row * width, *dtotal = Residual ? this->dtotal + row * width : nullptr;
    const Out* const dy = this->dy + row * width;
    const Sink<In> dx = this->dx + row * width;
    const Index ahead = std::max<Index>(2 * width, 1024);
    for_vectors<In, 4>(width, [&](auto at) {
      at.prefetch(x, ahead);
      at.prefetch(dy, ahead);

      V grad = centred(at.load(x), mean) * flow.slope;
      if constexpr (Center) grad += flow.offset;
      grad += at.load(dy) * at.load(scale) * rstd;
      if constexpr (Residual) grad += at.load(dtotal);
      at.store(dx, grad);
    });
  }

  const Out* const dy;
  const In* const dtotal;
  const T *const mean, *const var;
  const Sink<In> dx;
};

template <class In, class Out, bool Center>
void run_pass(const Call& call) {
  call.has("dy") ? Backward<In, Out, Center>(call).run(call)
                 : Forward<In, Out, Center>(call).run(call);
}

}  // namespace

void run_rows(const Call& call) {
  call.with_types(call.sizes[2], [&](auto x, auto y) {
    NormOptions(call).center ? run_pass<decltype(x), decltype(y), true>(call)
                             : run_pass<decltype(x), decltype(y), false>(call);
  });
}

}  // namespace jaxnorm
