// Two ways to walk over part of an array of shape (rows, channels, after), so that formulas with
// per-channel coefficients are written once for both layouts. Each walker has:
//
//   reduce<N>(tile, table, sums, body)   body returns Terms{u, v}; for each channel,
//                                        sums.first += sum(u) and sums.second += sum(u * v)
//   map<N>(tile, table, body)            body stores its own results
//
// Both call body(at, offset, k, valid). The vector is at.load(x + offset). k[0..N) are vectors of
// its channels' coefficients, from the first N arrays of the table. valid() loads its mask.
#pragma once

#include <numeric>

#include "formulas.h"
#include "loops.h"

namespace jaxnorm {

// With d = x - mean and h = d * rstd: z = d * gain + bias, and dx = dz * gain + h * slope + offset.
enum Coefficient { kMean, kGain, kBias, kRstd, kSlope, kOffset, kCoefficients };

template <class T>
using Table = std::array<T*, kCoefficients>;

template <class V>
struct Terms {
  V u, v;
};

// Two numbers for each channel.
struct Sums {
  double *first, *second;

  void clear(Index channels) const {
    std::fill_n(first, channels, 0);
    std::fill_n(second, channels, 0);
  }
};

// Adjacent channels, over a range of the rows * after positions that each channel has.
template <class T>
struct Tile {
  Index offset;  // of the first channel in row 0
  Index channels, begin, end;
  const T* mask;  // null, or 1 or 0 for each position
};

// Vectors run along `after`, within one channel. For channels-first arrays.
template <class In>
struct PlaneWalker {
  using T = Wide<In>;

  Index row_stride, after;

  template <int N, class Body>
  HOT_LOOPS void reduce(Tile<T> tile, Table<T> table, Sums totals, Body body) const {
    for_runs<N>(tile, table, [&](Index channel, Index offset, Index position, Index n, auto* k) {
      const auto sums = sum_vectors<In, 2, 2>(n, [&](auto at, Vec<T>* sums) {
        const auto [u, v] = body(at, offset, k, [&] { return at.load(tile.mask + position); });
        sums[0] += at.fresh(u);
        sums[1] += at.fresh(u) * at.fresh(v);
      });
      totals.first[channel] += add_lanes(sums[0]);
      totals.second[channel] += add_lanes(sums[1]);
    });
  }

  template <int N, class Body>
  HOT_LOOPS void map(Tile<T> tile, Table<T> table, Body body) const {
    for_runs<N>(tile, table, [&](Index, Index offset, Index position, Index n, auto* k) {
      for_vectors<In, 2>(
          n, [&](auto at) { body(at, offset, k, [&] { return at.load(tile.mask + position); }); });
    });
  }

  // A tile may be cut at multiples of this many positions.
  Index granule() const { return kIsPaired<In> ? kPair : kLanes<T>; }

 private:
  template <int N, class Visit>
  void for_runs(Tile<T> tile, Table<T> table, Visit visit) const {
    for (Index row = tile.begin / after; row * after < tile.end; ++row) {
      const Index low = std::max<Index>(tile.begin - row * after, 0);
      const Index high = std::min(tile.end - row * after, after);
      for (Index channel = 0; channel < tile.channels; ++channel) {
        Vec<T> k[kCoefficients] = {};
        for (int i = 0; i < N; ++i) k[i] = splat(table[i][channel]);
        const Index offset = tile.offset + row * row_stride + channel * after + low;
        visit(channel, offset, row * after + low, high - low, k);
      }
    }
  }
};

// The lane walker's scratch: the coefficients and two sums, for each lane of a line.
constexpr int kLaneArrays = kCoefficients + 2;
// Lines that it takes at a time, which share their loads of those.
constexpr int kLinesTogether = 4;

// Vectors run across channels. For channels-last arrays, and those with a short `after`.
// Where rows are narrow, `fold` of them make one line. A mask needs `fold` and `after` to be 1.
template <class In, int Together = kLinesTogether>
struct LaneWalker {
  using T = Wide<In>;

  Index row_stride, after, fold;
  const Scratch<T>& scratch;  // arrays as long as a line
  Index worker;

  template <int N, class Body>
  HOT_LOOPS void reduce(Tile<T> tile, Table<T> table, Sums totals, Body body) const {
    table = by_lane(tile, table, N);
    T *const sum_u = array(kCoefficients), *const sum_uv = array(kCoefficients + 1);
    const Index line = fold * tile.channels * after, block = kTermsPerSum * fold * after;
    for (const Index end = tile.end; tile.begin < end; tile.begin += block) {
      tile.end = std::min(tile.begin + block, end);
      std::fill_n(sum_u, line, 0);
      std::fill_n(sum_uv, line, 0);
      for_lines<N>(tile, table, [&](auto at, auto each_line, auto* k) {
        Vec<T> us = at.load(sum_u), uvs = at.load(sum_uv);
        each_line([&](Index offset, auto valid) {
          const auto [u, v] = body(at, offset, k, valid);
          us += at.fresh(u);
          uvs += at.fresh(u) * at.fresh(v);
        });
        at.store(sum_u, us);
        at.store(sum_uv, uvs);
      });
      add_by_channel(tile, sum_u, totals.first);
      add_by_channel(tile, sum_uv, totals.second);
    }
  }

  template <int N, class Body>
  HOT_LOOPS void map(Tile<T> tile, Table<T> table, Body body) const {
    for_lines<N>(tile, by_lane(tile, table, N), [&](auto at, auto each_line, auto* k) {
      each_line([&](Index offset, auto valid) { body(at, offset, k, valid); });
    });
  }

  Index granule() const { return after * fold; }

 private:
  T* array(int i) const { return scratch[worker * kLaneArrays + i]; }

  [[gnu::noinline]] Table<T> by_lane(Tile<T> tile, Table<T> table, int count) const {
    if (fold == 1 && after == 1 && !kIsPaired<In>) return table;
    for (int i = 0; i < count; ++i) {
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

  [[gnu::noinline]] void add_by_channel(Tile<T> tile, T* lanes, double* totals) const {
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

  // Calls visit(at, each_line, k) for each vector of lanes, in each few lines.
  template <int N, class Visit>
  void for_lines(Tile<T> tile, Table<T> table, Visit visit) const {
    const Index rows_per_line = fold, stride = row_stride;
    const Index lanes = tile.channels * after, end = tile.end / after;
    const auto sweep = [&](auto lines, Index row, Index n) {
      for_vectors<In>(n, [&](auto at) {
        Vec<T> k[kCoefficients] = {};
        for (int i = 0; i < N; ++i) k[i] = at.load(table[i]);
        const auto each_line = [&](auto body) {
#pragma GCC unroll 4
          for (int i = 0; i < decltype(lines)::value; ++i) {
            const Index first = row + i * rows_per_line;
            body(tile.offset + first * stride, [&] { return splat(tile.mask[first]); });
          }
        };
        visit(at, each_line, k);
      });
    };
    Index row = tile.begin / after;
    if constexpr (Together > 1) {
      for (; row + Together * rows_per_line <= end; row += Together * rows_per_line) {
        sweep(std::integral_constant<int, Together>{}, row, rows_per_line * lanes);
      }
    }
    for (; row < end; row += rows_per_line) {
      sweep(std::integral_constant<int, 1>{}, row, std::min(rows_per_line, end - row) * lanes);
    }
  }
};

}  // namespace jaxnorm
