// Two ways to walk over part of an array of shape (rows, channels, after), so that formulas with
// per-channel coefficients are written once for both layouts. Each walker has:
//
//   reduce<N>(tile, table, first, second, body)   body returns Terms{u, v}; for each channel,
//                                                 first = sum(u) and second = sum(u * v)
//   map<N>(tile, table, body)                     body stores its own results
//
// Both call body(at, offset, k). The vector is at.load(x + offset), and k[0..N) are vectors of
// its channels' coefficients, from the first N arrays of the table.
#pragma once

#include <numeric>

#include "formulas.h"
#include "loops.h"

namespace jaxnorm {

enum Coefficient { kMean, kGain, kBias, kSlope, kOffset, kCoefficients };

template <class T>
using Table = std::array<T*, kCoefficients>;

template <class V>
struct Terms {
  V u, v;
};

// Adjacent channels, over a range of the rows * after positions that each channel has.
struct Tile {
  Index offset;  // of the first channel in row 0
  Index channels, begin, end;
};

// Vectors run along `after`, within one channel. For channels-first arrays.
template <class In>
struct PlaneWalker {
  using T = Wide<In>;

  Index row_stride, after;

  template <int N, class Body>
  HOT_LOOPS void reduce(Tile tile, Table<T> table, double* first, double* second, Body body) const {
    std::fill_n(first, tile.channels, 0);
    std::fill_n(second, tile.channels, 0);
    for_runs<N>(tile, table, [&](Index channel, Index offset, Index n, const Vec<T>* k) {
      const auto sums = sum_vectors<In, 2, 2>(n, [&](auto at, Vec<T>* sums) {
        const auto [u, v] = body(at, offset, k);
        sums[0] += at.fresh(u);
        sums[1] += at.fresh(u) * at.fresh(v);
      });
      first[channel] += sums[0];
      second[channel] += sums[1];
    });
  }

  template <int N, class Body>
  HOT_LOOPS void map(Tile tile, Table<T> table, Body body) const {
    for_runs<N>(tile, table, [&](Index, Index offset, Index n, const Vec<T>* k) {
      for_vectors<In, 2>(n, [&](auto at) { body(at, offset, k); });
    });
  }

  Index granule() const { return kIsPaired<In> ? kPair : kLanes<T>; }

 private:
  template <int N, class Visit>
  void for_runs(Tile tile, Table<T> table, Visit visit) const {
    for (Index row = tile.begin / after; row * after < tile.end; ++row) {
      const Index low = std::max<Index>(tile.begin - row * after, 0);
      const Index high = std::min(tile.end - row * after, after);
      for (Index channel = 0; channel < tile.channels; ++channel) {
        Vec<T> k[kCoefficients] = {};
        for (int i = 0; i < N; ++i) k[i] = splat(table[i][channel]);
        visit(channel, tile.offset + row * row_stride + channel * after + low, high - low, k);
      }
    }
  }
};

// Vectors run across channels. For channels-last arrays, and those with a short `after`.
// Where rows are narrow, `fold` of them make one line, to fill the vectors.
template <class In>
struct LaneWalker {
  using T = Wide<In>;
  static constexpr int kScratchArrays = kCoefficients + 2;

  Index row_stride, after, fold;
  const Scratch<T>& scratch;  // arrays as long as a line
  Index worker;

  // How many rows of `lanes` values to fold, if they are contiguous.
  static Index fold_for(Index lanes, Index rows) {
    const Index whole_vectors = kLanes<T> / std::gcd(lanes, kLanes<T>);
    const Index fold = lanes >= 128 ? 1 : round_up(ceil_div(64, lanes), whole_vectors);
    return std::min(fold, ceil_div(rows, 16));
  }

  template <int N, class Body>
  HOT_LOOPS void reduce(Tile tile, Table<T> table, double* first, double* second, Body body) const {
    std::fill_n(first, tile.channels, 0);
    std::fill_n(second, tile.channels, 0);
    table = by_lane<N>(tile, table);
    T *const sum_u = array(kCoefficients), *const sum_uv = array(kCoefficients + 1);
    const Index line = fold * tile.channels * after, block = kTermsPerSum * fold * after;
    for (Index begin = tile.begin; begin < tile.end; begin += block) {
      std::fill_n(sum_u, line, 0);
      std::fill_n(sum_uv, line, 0);
      const Tile part{tile.offset, tile.channels, begin, std::min(begin + block, tile.end)};
      for_lines<N, 4>(part, table, [&](auto at, auto lines, Index offset, Index step, auto* k) {
        Vec<T> us{}, uvs{};
        for (int i = 0; i < lines.value; ++i) {
          const auto [u, v] = body(at, offset + i * step, k);
          us = i == 0 ? u : us + u;
          uvs = i == 0 ? u * v : uvs + u * v;
        }
        at.store(sum_u, at.load(sum_u) + at.fresh(us));
        at.store(sum_uv, at.load(sum_uv) + at.fresh(uvs));
      });
      add_by_channel(tile, sum_u, first);
      add_by_channel(tile, sum_uv, second);
    }
  }

  template <int N, class Body>
  HOT_LOOPS void map(Tile tile, Table<T> table, Body body) const {
    table = by_lane<N>(tile, table);
    for_lines<N, 1>(tile, table,
                    [&](auto at, auto, Index offset, Index, auto* k) { body(at, offset, k); });
  }

  Index granule() const { return after * fold; }

 private:
  T* array(int i) const { return scratch[worker * kScratchArrays + i]; }

  template <int N>
  [[gnu::noinline]] Table<T> by_lane(Tile tile, Table<T> table) const {
    if (fold == 1 && after == 1 && !kIsPaired<In>) return table;
    for (int i = 0; i < N; ++i) {
      T* lane = array(i);
      for (Index row = 0; row < fold; ++row) {
        if (after == 1) {
          lane = std::copy_n(table[i], tile.channels, lane);
        } else {
          for (Index c = 0; c < tile.channels; ++c) lane = std::fill_n(lane, after, table[i][c]);
        }
      }
      to_lane_order<In>(array(i), lane - array(i));
      table[i] = array(i);
    }
    return table;
  }

  [[gnu::noinline]] void add_by_channel(Tile tile, T* lanes, double* totals) const {
    from_lane_order<In>(lanes, fold * tile.channels * after);
    for (Index row = 0; row < fold; ++row, lanes += tile.channels * after) {
      if (after == 1) {
        for (Index c = 0; c < tile.channels; ++c) totals[c] += lanes[c];
      } else {
        for (Index c = 0; c < tile.channels; ++c)
          totals[c] = std::accumulate(lanes + c * after, lanes + (c + 1) * after, totals[c]);
      }
    }
  }

  // Takes `Together` lines at a time, which share their loads of coefficients and sums.
  template <int N, int Together, class Visit>
  void for_lines(Tile tile, Table<T> table, Visit visit) const {
    const Index step = fold * row_stride, lanes = tile.channels * after;
    const Index rows_per_line = fold, stride = row_stride, end = tile.end / after;
    const auto sweep = [&](auto lines, Index row, Index n) {
      const Index offset = tile.offset + row * stride;
      for_vectors<In, Together == 1 ? 4 : 1>(n, [&](auto at) {
        Vec<T> k[kCoefficients] = {};
        for (int i = 0; i < N; ++i) k[i] = at.load(table[i]);
        visit(at, lines, offset, step, k);
      });
    };
    Index row = tile.begin / after;
    for (; Together > 1 && row + Together * rows_per_line <= end; row += Together * rows_per_line) {
      sweep(std::integral_constant<int, Together>{}, row, rows_per_line * lanes);
    }
    for (; row < end; row += rows_per_line) {
      sweep(std::integral_constant<int, 1>{}, row, std::min(rows_per_line, end - row) * lanes);
    }
  }
};

// Writes each channel's mean and variance within a tile; `pilot` is scratch.
//
// The one full pass is taken about the mean of 1/32 of the values. That lies within sqrt(32)
// deviations of the mean whatever the data, so at most 5 bits cancel.
template <class Walker, class In, class T>
void measure_tile(const Walker& walker, Tile tile, const In* x, Index ahead, bool center, T* pilot,
                  double* mean, double* var) {
  const auto sum_about_pilot = [&](Tile part) {
    walker.template reduce<1>(part, {pilot}, mean, var, [x, ahead](auto at, Index offset, auto* k) {
      at.prefetch(x + offset, ahead);
      const Vec<T> d = at.load(x + offset) - k[kMean];
      return Terms<Vec<T>>{d, d};
    });
  };
  const Index n = tile.end - tile.begin;
  std::fill_n(pilot, tile.channels, 0);
  if (center) {
    const Index sample = std::min(n, round_up(ceil_div(n, 32), walker.granule()));
    sum_about_pilot({tile.offset, tile.channels, tile.begin, tile.begin + sample});
    for (Index c = 0; c < tile.channels; ++c) pilot[c] = mean[c] * (1.0 / sample);
  }
  sum_about_pilot(tile);
  for (Index c = 0; c < tile.channels; ++c) {
    const Moments moments(pilot[c], center ? mean[c] : 0, var[c], 1.0 / n);
    mean[c] = moments.mean;
    var[c] = moments.var;
  }
}

}  // namespace jaxnorm
