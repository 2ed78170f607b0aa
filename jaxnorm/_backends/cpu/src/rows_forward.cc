// The row kernel's forward pass: layer and RMS norm over the last axes, and group norm of vectors.
#include "rows.h"

namespace jaxnorm {
namespace {

// A pilot whose squared distance from the mean is over this many variances cancels too many bits.
constexpr int kFarPilot = 8;

template <class In, class Out, RowKind Kind>
struct Forward : Rows<In, Out, Kind> {
  using Base = Rows<In, Out, Kind>;
  using Base::width, Base::groups, Base::rows;
  using T = Wide<In>;
  using V = Vec<T>;

  explicit Forward(const Call& call)
      : Base(call),
        block(std::clamp<Index>(kValuesPerBlock / width, 1, kLanes<T>)),
        y(call.sink<Out>("y", width)),
        mean(call.result<T>("mean", rows)),
        var(call.result<T>("var", rows)) {
    if (!call.has("residual")) return;
    total = call.result<In>("total", call.values);
    if (std::is_same_v<In, float> && call.get("residual").dtype == Dtype::kBFloat16) {
      narrow_residual = call.input<BFloat16>("residual", call.values);
    } else {
      residual = call.input<In>("residual", call.values);
    }
  }

  void run(const Call& call) {
    std::vector<T> copies[2];
    this->put_in_lane_order(call.sizes[0], copies);
    // Whole blocks, if they fit in a task.
    const Index lines = round_up(ceil_div(kValuesPerTask, groups * width), block);
    const Chunks chunks(call.sizes[0], call.sizes[1], lines);
    call.threads.run(chunks.count(), [&](Index chunk, Index) {
      run_chunk(*this, chunks.problem(chunk), chunks.begin(chunk) * groups,
                chunks.end(chunk) * groups);
    });
  }

  HOT_LOOPS static void run_chunk(Forward self, Index problem, Index begin, Index end) {
    self.select(problem);
    const In* const source = self.total ? self.total : self.x;
    for (Index first = begin, group = 0; first < end; first += self.block) {
      const Index count = std::min(self.block, end - first);
      if (self.total) self.add_residual(first * self.width, count * self.width);
      const Moments<V> moments = self.measure(source, first, count);
      store_lanes(self.mean + first, count, moments.mean);
      store_lanes(self.var + first, count, moments.var);
      const V rstd = inverse_divisor(moments.var, self.options);
      for (Index i = 0; i < count; ++i, group = self.next_group(group)) {
        self.normalize(source, first + i, group, moments.mean[i], rstd[i]);
      }
    }
  }

  void add_residual(Index offset, Index n) const {
    const auto add = [&](const auto* addend) {
      for_vectors<In, 2>(n, [&](auto at) {
        at.prefetch(this->x + offset, n);
        at.prefetch(addend + offset, n);
        at.prefetch(total + offset, n);
        const V sum = at.load(this->x + offset) + at.load(addend + offset);
        at.store(total + offset, round_to_even<In>(sum));
      });
    };
    if constexpr (std::is_same_v<In, float>) {
      if (narrow_residual) return add(narrow_residual);
    }
    add(residual);
  }

  // One sweep about each row's first value. Where that was far out, one more about the mean.
  Moments<V> measure(const In* source, Index first, Index count) const {
    V sums[kLanes<T>] = {}, squares[kLanes<T>] = {};
    T pilots[kLanes<T>] = {};
    for (Index i = 0; this->centers() && i < count; ++i) {
      if (!this->is_padding(first + i)) pilots[i] = load_one(source + (first + i) * width);
    }
    auto is_due = V{} == V{};
    for (bool last = !this->centers();; last = true) {
      for (Index i = 0; i < count; ++i) {
        if (!is_due[i] || this->is_padding(first + i)) continue;
        const auto totals = sum_about(source + (first + i) * width, pilots[i]);
        sums[i] = totals[0];
        squares[i] = totals[1];
      }
      const V sum = this->centers() ? isa::add_lanes_of_each(sums) : V{};
      Moments<V> moments(load(pilots), sum, isa::add_lanes_of_each(squares), this->inverse_width);
      is_due = moments.shift * moments.shift > T(kFarPilot) * moments.var;
      if (!last && isa::any(is_due)) {
        store(pilots, is_due ? moments.mean : load(pilots));
        continue;
      }
      if (Base::kAny && this->mask) {
        moments.var = load_lanes(this->mask + first, count) == 0 ? splat(T(1)) : moments.var;
      }
      return moments;
    }
  }

  std::array<V, 2> sum_about(const In* row, T pilot) const {
    return sum_vectors<In, 2, kIsPaired<In> ? 2 : 4>(width, [&](auto at, V* sums) {
      const V d = at.fresh(this->centred(at.load(row), pilot));
      if constexpr (Kind != RowKind::kRms) sums[0] += d;
      sums[1] += d * d;
    });
  }

  void normalize(const In* source, Index row, Index group, T mean, T rstd) const {
    const Index offset = row * width, ahead = std::max(block * width, kLeastLookahead);
    const bool is_padding = this->is_padding(row);
    for_vectors<In, Base::kUnroll>(width, [&](auto at) {
      at.prefetch(source + offset, ahead);
      at.prefetch(y + offset, ahead);
      V x = at.load(source + offset);
      if (is_padding) x = Padding(x, V{}).clean(x);
      const V z = this->shaped(at, group * width, this->centred(x, mean) * rstd);
      at.store(y + offset, this->ending.forward(at, offset, z));
    });
  }

  Index block;
  Sink<Out> y;
  T *mean, *var;
  const In* residual = nullptr;
  const BFloat16* narrow_residual = nullptr;
  In* total = nullptr;
};

}  // namespace

void run_rows(const Call& call) {
  call.require_operation({Operation::kForward, Operation::kBackward});
  if (call.operation == Operation::kBackward) return run_rows_backward(call);
  run_row_pass<Forward>(call, true);
}

}  // namespace jaxnorm
