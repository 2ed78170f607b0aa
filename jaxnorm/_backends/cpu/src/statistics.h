// The channel kernels' steps between sweeps: from tiles' sums to statistics, and from those to
// per-channel coefficients. They never touch an array of the size of x.
#pragma once

#include "tiling.h"

namespace jaxnorm {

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

}  // namespace jaxnorm
