// Batch, group and instance norm: parameters are per channel, statistics per group of channels.
//
// Each pass first gathers sums and then emits its large result. A call may ask for either half
// alone, by the buffers that it names, which leaves room for a collective between them.
#include "statistics.h"

namespace jaxnorm {
namespace {

template <class Body>
void with_activation(NormOptions::Activation activation, Body body) {
  using A = NormOptions::Activation;
  if (activation == A::kIdentity) body(std::integral_constant<A, A::kIdentity>{});
  if (activation == A::kRelu) body(std::integral_constant<A, A::kRelu>{});
  if (activation == A::kSilu) body(std::integral_constant<A, A::kSilu>{});
}

// The steps that sweep over a tile. Each is null if the call does not ask for its result.
template <class T>
struct Sweeps {
  typename Tiling<T>::TileStep gather, emit;
};

template <class In, class Out, NormOptions::Activation A, class T>
typename Tiling<T>::TileStep apply_sweep(const Statistics<T>& stats) {
  const Tiling<T>& tiling = stats.tiling;
  const In* const x = stats.call.template data<const In>("x", tiling.values());
  const auto y = stats.call.template sink<Out>("y", tiling.common_run());
  const auto normalize = [x, y, ahead = tiling.lookahead()](auto at, Index i, auto* k) {
    at.prefetch(x + i, ahead);
    at.store(y + i, activate<A>((at.load(x + i) - k[kMean]) * k[kGain] + k[kBias]));
  };
  return [&tiling, normalize](Tile tile, Index, const auto& work, Index worker) {
    tiling.template with_walker<In>(
        worker, [&](auto walker) { walker.template map<3>(tile, work.table, normalize); });
  };
}

template <class In, class T>
typename Tiling<T>::TileStep moment_sweep(const Statistics<T>& stats) {
  const In* const x = stats.call.template data<const In>("x", stats.tiling.values());
  return [&stats, x](Tile tile, Index chunk, const auto& work, Index worker) {
    stats.tiling.template with_walker<In>(worker, [&](auto walker) {
      measure_tile(walker, tile, x, stats.tiling.lookahead(), stats.options.center,
                   stats.tiling.pilot(worker), work.first(chunk), work.second(chunk));
    });
  };
}

template <class In, class Out, NormOptions::Activation A, class T>
Sweeps<T> backward_sweeps(const Statistics<T>& stats) {
  const Tiling<T>& tiling = stats.tiling;
  const In* const x = stats.call.template data<const In>("x", tiling.values());
  const Out* const dy = stats.call.template data<const Out>("dy", tiling.values());

  const auto dz_and_d = [x, dy, ahead = tiling.lookahead()](auto at, Index i, auto* k) {
    at.prefetch(x + i, ahead);
    at.prefetch(dy + i, ahead);
    const Vec<T> d = at.load(x + i) - k[kMean];
    return Terms<Vec<T>>{before_activation<A>(at.load(dy + i), d * k[kGain] + k[kBias]), d};
  };
  Sweeps<T> sweeps;
  if (stats.call.has("dscale")) {
    sweeps.gather = [&tiling, dz_and_d](Tile tile, Index chunk, const auto& work, Index worker) {
      tiling.template with_walker<In>(worker, [&](auto walker) {
        walker.template reduce<3>(tile, work.table, work.first(chunk), work.second(chunk),
                                  dz_and_d);
      });
    };
  }
  if (stats.call.has("dx")) {
    const auto dx = stats.call.template sink<In>("dx", tiling.common_run());
    sweeps.emit = [&tiling, dz_and_d, dx](Tile tile, Index, const auto& work, Index worker) {
      tiling.template with_walker<In>(worker, [&](auto walker) {
        walker.template map<5>(tile, work.table, [dz_and_d, dx](auto at, Index i, auto* k) {
          const auto [dz, d] = dz_and_d(at, i, k);
          at.store(dx + i, dz * k[kGain] + (d * k[kSlope] + k[kOffset]));
        });
      });
    };
  }
  return sweeps;
}

template <class T>
void run_forward(const Statistics<T>& stats, const Sweeps<T>& sweeps) {
  const Tiling<T>& tiling = stats.tiling;
  if (!sweeps.gather) return tiling.run(stats.fill_table(), nullptr, nullptr, sweeps.emit);
  T* const mean = stats.call.template data<T>("mean", tiling.statistics());
  T* const var = stats.call.template data<T>("var", tiling.statistics());
  const auto fill_table = sweeps.emit ? stats.fill_table() : nullptr;
  const auto combine = [&](const Unit& unit, const auto& work) {
    stats.pool_moments(unit, work, mean, var);
    if (fill_table) fill_table(unit, work);
  };
  tiling.run(nullptr, sweeps.gather, combine, sweeps.emit);
}

// The second half of the backward pass alone, from given means of g and g * h.
template <class T>
void run_input_grad(const Statistics<T>& stats, const Sweeps<T>& sweeps) {
  const T* const mean_g = stats.call.template data<const T>("mean_g", stats.tiling.statistics());
  const T* const mean_gh = stats.call.template data<const T>("mean_gh", stats.tiling.statistics());
  const auto combine = [&](const Unit& unit, const auto& work) {
    for (Index g = 0, i = unit.first_group; g < unit.groups; ++g, ++i) {
      stats.set_backflow(unit, work, g, mean_g[i], mean_gh[i]);
    }
  };
  stats.tiling.run(stats.fill_table(), nullptr, combine, sweeps.emit);
}

template <class T>
void run_backward(const Statistics<T>& stats, const Sweeps<T>& sweeps) {
  const Call& call = stats.call;
  const Tiling<T>& tiling = stats.tiling;
  const Index parameters = tiling.problems * tiling.channels;
  const auto scale = call.parameter<T>("scale", tiling.problems, tiling.channels);
  T* const sum_g = sweeps.emit ? nullptr : call.data<T>("sum_g", tiling.statistics());
  T* const sum_gh = sweeps.emit ? nullptr : call.data<T>("sum_gh", tiling.statistics());
  const Scratch<T> by_slab(2, parameters * tiling.outer);
  const double inverse_n = 1.0 / (tiling.positions * tiling.width);
  const auto combine = [&](const Unit& unit, const auto& work) {
    const Index slab = unit.slab * tiling.channels;
    stats.pool_sums(unit, work, scale[unit.problem], by_slab[0] + slab, by_slab[1] + slab,
                    [&](Index group, double g, double gh) {
                      if (sweeps.emit) {
                        stats.set_backflow(unit, work, group, g * inverse_n, gh * inverse_n);
                      } else {
                        sum_g[unit.first_group + group] = g;
                        sum_gh[unit.first_group + group] = gh;
                      }
                    });
    // A lone value is its own mean. Its dx is zero, and not what a fused multiply-add leaves.
    if (inverse_n == 1 && stats.options.center) {
      for (const int i : {kGain, kSlope, kOffset}) std::fill_n(work.table[i], unit.channels, 0);
    }
  };
  tiling.run(stats.fill_table(), sweeps.gather, combine, sweeps.emit);
  stats.sum_over_outer(by_slab[0], call.data<T>("dscale", parameters));
  stats.sum_over_outer(by_slab[1], call.data<T>("dbias", parameters));
}

template <class In, class Out, class T>
void run_pass(const Statistics<T>& stats) {
  with_activation(stats.options.activation, [&](auto activation) {
    constexpr NormOptions::Activation A = decltype(activation)::value;
    if (stats.call.has("dy")) {
      const auto sweeps = backward_sweeps<In, Out, A>(stats);
      return sweeps.gather ? run_backward(stats, sweeps) : run_input_grad(stats, sweeps);
    }
    Sweeps<T> sweeps;
    if (stats.call.has("y")) sweeps.emit = apply_sweep<In, Out, A>(stats);
    if (stats.call.get("mean").is_result) sweeps.gather = moment_sweep<In>(stats);
    run_forward(stats, sweeps);
  });
}

}  // namespace

void run_channels(const Call& call) {
  if (call.get("x").dtype == Dtype::kFloat64)
    return run_pass<double, double>(Statistics<double>(call));
  const Statistics<float> stats(call);
  call.with_types(stats.tiling.common_run(), [&](auto x, auto y) {
    if constexpr (sizeof x < sizeof(double)) run_pass<decltype(x), decltype(y)>(stats);
  });
}

}  // namespace jaxnorm
