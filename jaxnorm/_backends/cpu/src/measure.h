// Each channel's mean and variance within a tile.
//
// The one full sweep is taken about the mean of 1/32 of the values. That pilot lies within
// sqrt(32) deviations of the mean whatever the data, so at most 5 bits cancel.
#pragma once

#include "walkers.h"

namespace jaxnorm {

constexpr Index kPilotShare = 32;

// How many of the positions from `begin` to `end` count.
template <class T>
[[gnu::noinline]] double count_valid(const T* mask, Index begin, Index end) {
  if (!mask) return end - begin;
  const auto sums = sum_vectors<T, 1, 2>(
      end - begin, [&](auto at, Vec<T>* sums) { sums[0] += at.fresh(at.load(mask + begin)); });
  return add_lanes(sums[0]);
}

// Writes the means and the variances to `moments`, and returns the count. `pilot` is scratch.
template <bool Masked, class Walker, class In, class T>
double measure_tile(const Walker& walker, Tile<T> tile, const In* x, Index ahead, bool center,
                    T* pilot, Sums moments) {
  const auto sum_about_pilot = [&](Tile<T> part) {
    moments.clear(part.channels);
    walker.template reduce<1>(part, {pilot}, moments,
                              [x, ahead](auto at, Index offset, auto* k, auto valid) {
                                at.prefetch(x + offset, ahead);
                                Vec<T> d = at.load(x + offset) - k[kMean];
                                if constexpr (Masked) d = valid() != 0 ? d : Vec<T>{};
                                return Terms<Vec<T>>{d, d};
                              });
  };
  const double count = count_valid(tile.mask, tile.begin, tile.end);
  std::fill_n(pilot, tile.channels, 0);
  if (center && count > 0) {
    const Index step = round_up(ceil_div(tile.end - tile.begin, kPilotShare), walker.granule());
    Tile<T> sample = tile;
    double sampled = 0;
    for (sample.end = tile.begin; sampled * kPilotShare < count && sample.end < tile.end;) {
      const Index next = std::min(sample.end + step, tile.end);
      sampled += count_valid(tile.mask, sample.end, next);
      sample.end = next;
    }
    sum_about_pilot(sample);
    for (Index c = 0; c < tile.channels; ++c) pilot[c] = moments.first[c] * (1 / sampled);
  }
  sum_about_pilot(tile);
  if (!center) std::fill_n(moments.first, tile.channels, 0);
  const double inverse_n = 1 / std::max(count, 1.0);
  for (Index c = 0; c < tile.channels; ++c) {
    const Moments<double> channel(pilot[c], moments.first[c], moments.second[c], inverse_n);
    moments.first[c] = channel.mean;
    moments.second[c] = channel.var;
  }
  return count;
}

}  // namespace jaxnorm
