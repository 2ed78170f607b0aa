// Batch, group and instance norm: parameters are per channel, statistics per group of channels.
//
// Each pass first gathers sums and then emits its large result. A call may ask for either half
// alone, by the buffers that it names, which leaves room for a collective between them.
#include "tiling.h"

namespace jaxnorm {
namespace {

template <class Body>
void with_activation(NormOptions::Activation activation, Body body) {
  using A = NormOptions::Activation;
  if (activation == A::kIdentity) body(std::integral_constant<A, A::kIdentity>{});
  if (activation == A::kRelu) body(std::integral_constant<A, A::kRelu>{});
  if (activation == A::kSilu) body(std::integral_constant<A, A::kSilu>{});
}

// The steps that work on a unit's statistics and never touch an array of the size of x.
template <class T>
struct Statistics {
  using Workspace = typename Tiling<T>::Workspace;

  explicit Statistics(const Call& call)
      : call(call),
        options(call),
        tiling(call),
        mean(call.data<const T>("mean", tiling.statistics())),
        var(call.data<const T>("var", tiling.statistics())) {}

  typename Tiling<T>::UnitStep fill_table() const {
    const auto scale = call.parameter<T>("scale", tiling.problems, tiling.channels);
    const auto bias = call.parameter<T>("bias", tiling.problems, tiling.channels);
    return [this, scale, bias](const Unit& unit, const Workspace& work) {
      const T* const gamma = scale[unit.problem] + unit.first_channel;
      std::copy_n(bias[unit.problem] + unit.first_channel, unit.channels, work.table[kBias]);
      for (Index g = 0, c = 0; g < unit.groups; ++g) {
        const T rstd = options.inverse_deviation(var[unit.first_group + g]);
        for (Index i = 0; i < tiling.width; ++i, ++c) {
          work.table[kMean][c] = mean[unit.first_group + g];
          work.table[kGain][c] = rstd * gamma[c];
        }
      }
    };
  }

  // Pools the moments of a group's channels and chunks, about the first of their means.
  void pool_moments(const Unit& unit, const Workspace& work, T* mean_out, T* var_out) const {
    const double inverse_n = 1.0 / (tiling.positions * tiling.width);
    for (Index g = 0; g < unit.groups; ++g) {
      const Index first = g * tiling.width;
      const double pilot = work.first(0)[first];
      double sum = 0, squares = 0;
      for (Index chunk = 0; chunk < tiling.chunks; ++chunk) {
        const double n = tiling.positions_in(chunk);
        for (Index c = first; c < first + tiling.width; ++c) {
          const double d = work.first(chunk)[c] - pilot;
          sum += n * d;
          squares += n * (d * d + work.second(chunk)[c]);
        }
      }
      const Moments moments(pilot, sum, squares, inverse_n);
      mean_out[unit.first_group + g] = moments.mean;
      var_out[unit.first_group + g] = moments.var;
    }
  }

  // From the tiles' sums of dz and dz * d: the slab's dbias and dscale, and for each group
  // use(group, sum of g, sum of g * h).
  template <class Use>
  void pool_sums(const Unit& unit, const Workspace& work, const T* scale, T* dscale, T* dbias,
                 Use use) const {
    double *const dz = work.first(0), *const moved = work.second(0);
    for (Index chunk = 1; chunk < tiling.chunks; ++chunk) {
      for (Index c = 0; c < unit.channels; ++c) dz[c] += work.first(chunk)[c];
      for (Index c = 0; c < unit.channels; ++c) moved[c] += work.second(chunk)[c];
    }
    for (Index g = 0, c = 0; g < unit.groups; ++g) {
      const double rstd = options.inverse_deviation(var[unit.first_group + g]);
      double sum_g = 0, sum_gh = 0;
      for (Index i = 0, channel = unit.first_channel + c; i < tiling.width; ++i, ++c, ++channel) {
        dbias[channel] = dz[c];
        dscale[channel] = moved[c] * rstd;
        sum_g += dz[c] * scale[channel];
        sum_gh += moved[c] * rstd * scale[channel];
      }
      use(g, sum_g, sum_gh);
    }
  }

  void set_backflow(const Unit& unit, const Workspace& work, Index g, T mean_g, T mean_gh) const {
    const T rstd = options.inverse_deviation(var[unit.first_group + g]);
    const Backflow<T> flow(rstd, mean_g, mean_gh, options.center);
    for (Index c = g * tiling.width; c < (g + 1) * tiling.width; ++c) {
      work.table[kSlope][c] = flow.slope;
      work.table[kOffset][c] = flow.offset;
    }
  }

  void sum_over_outer(const T* by_slab, T* result) const {
    std::vector<double> totals(tiling.channels);
    for (Index problem = 0; problem < tiling.problems; ++problem) {
      std::fill(totals.begin(), totals.end(), 0);
      for (Index i = 0; i < tiling.outer; ++i) {
        for (double& total : totals) total += *by_slab++;
      }
      result = std::copy(totals.begin(), totals.end(), result);
    }
  }

  const Call& call;
  const NormOptions options;
  const Tiling<T> tiling;
  const T *const mean, *const var;
};

// The steps that sweep over a tile. Each is null if the call does not ask for its result.
template <class T>
struct Sweeps {
  typename Tiling<T>::TileStep gather, emit;
};

template <class In, class Out, NormOptions::Activation A, class T>
Sweeps<T> forward_sweeps(const Statistics<T>& stats) {
  const Tiling<T>& tiling = stats.tiling;
  const In* const x = stats.call.template data<const In>("x", tiling.values());
  Out* const y = stats.call.template optional<Out>("y", tiling.values());
  Sweeps<T> sweeps;
  if (y) {
    sweeps.emit = [&tiling, x, y](Tile tile, Index, const auto& work, Index worker) {
      tiling.with_walker(worker, [&](auto walker) {
        walker.template map<3>(tile, work.table, [x, y](auto at, Index i, auto* k) {
          at.store(y + i, activate<A>((at.load(x + i) - k[kMean]) * k[kGain] + k[kBias]));
        });
      });
    };
  }
  return sweeps;
}

template <class In, class T>
typename Tiling<T>::TileStep moment_sweep(const Statistics<T>& stats) {
  const In* const x = stats.call.template data<const In>("x", stats.tiling.values());
  return [&stats, x](Tile tile, Index chunk, const auto& work, Index worker) {
    stats.tiling.with_walker(worker, [&](auto walker) {
      measure_tile(walker, tile, x, stats.options.center, stats.tiling.pilot(worker),
                   work.first(chunk), work.second(chunk));
    });
  };
}

template <class In, class Out, NormOptions::Activation A, class T>
Sweeps<T> backward_sweeps(const Statistics<T>& stats) {
  const Tiling<T>& tiling = stats.tiling;
  const In* const x = stats.call.template data<const In>("x", tiling.values());
  const Out* const dy = stats.call.template data<const Out>("dy", tiling.values());
  In* const dx = stats.call.template optional<In>("dx", tiling.values());
  const auto dz_and_d = [x, dy](auto at, Index i, auto* k) {
    const Vec<T> d = at.load(x + i) - k[kMean];
    return Terms<Vec<T>>{before_activation<A>(at.load(dy + i), d * k[kGain] + k[kBias]), d};
  };
  Sweeps<T> sweeps;
  if (stats.call.has("dscale")) {
    sweeps.gather = [&tiling, dz_and_d](Tile tile, Index chunk, const auto& work, Index worker) {
      tiling.with_walker(worker, [&](auto walker) {
        walker.template reduce<3>(tile, work.table, work.first(chunk), work.second(chunk),
                                  dz_and_d);
      });
    };
  }
  if (dx) {
    sweeps.emit = [&tiling, dz_and_d, dx](Tile tile, Index, const auto& work, Index worker) {
      tiling.with_walker(worker, [&](auto walker) {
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

}  // namespace

void run_channels(const Call& call) {
  call.with_types([&](auto x, auto y) {
    using In = decltype(x);
    using Out = decltype(y);
    const Statistics<Wide<In>> stats(call);
    with_activation(stats.options.activation, [&](auto activation) {
      constexpr NormOptions::Activation A = decltype(activation)::value;
      if (call.has("dy")) {
        const auto sweeps = backward_sweeps<In, Out, A>(stats);
        return sweeps.gather ? run_backward(stats, sweeps) : run_input_grad(stats, sweeps);
      }
      auto sweeps = forward_sweeps<In, Out, A>(stats);
      if (call.get("mean").is_result) sweeps.gather = moment_sweep<In>(stats);
      run_forward(stats, sweeps);
    });
  });
}

}  // namespace jaxnorm
