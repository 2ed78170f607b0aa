// The two loop nests over part of an array of shape (rows, channels, after), whose coefficients
// are per channel. In "planes" a vector lies within one channel, and in "lanes" it crosses them.
//
//   map<N>(tile, table, body)            body stores its own results
//   reduce<N>(tile, table, sums, body)   body returns Terms{u, v}; for each channel,
//                                        sums.first += sum(u) and sums.second += sum(u * v)
//
// Both call body(at, i, k) for the vector at.load(x + i). The first N coefficients of k are set.
#pragma once

#include <numeric>

#include "sweeps.h"

namespace jaxnorm {

// An array for each coefficient, with a value for each channel.
enum Coefficient { kMean, kRstd, kScale, kBias, kMeanG, kMeanGh, kCoefficients };
template <class T>
using Table = std::array<T*, kCoefficients>;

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
  const T* mask;     // null, or 1 or 0 for each position
  double count = 0;  // of the positions that are valid; only `measure_tile` needs it
};

template <int N, class T, class Load>
Coefficients<T> coefficients(const Table<T>& table, bool has_padding, Load load) {
  const auto get = [&](int i) { return i < N ? load(table[i]) : Vec<T>{}; };
  return {.mean = get(kMean),
          .rstd = get(kRstd),
          .scale = get(kScale),
          .bias = get(kBias),
          .mean_g = get(kMeanG),
          .mean_gh = get(kMeanGh),
          .has_padding = has_padding};
}

// For channels-first arrays.
template <class T, bool Pairs>
struct Planes {
  Index stride, after;

  template <int N, class Body>
  HOT_LOOPS void map(Tile<T> tile, Table<T> table, Body given) const {
    const Body body = given;
    for_runs<N>(tile, table, [&](Index, Index i, Index n, auto k) {
      for_vectors<T, kVectorsPerStep, Pairs>(n, [&](auto at) { body(at, i, k(at)); });
    });
  }

  template <int N, class Body>
  HOT_LOOPS void reduce(Tile<T> tile, Table<T> table, Sums totals, Body given) const {
    const Body body = given;
    for_runs<N>(tile, table, [&](Index channel, Index i, Index n, auto k) {
      const auto sums = sum_vectors<T, 2, 2, Pairs>(n, [&](auto at, Vec<T>* sums) {
        const auto [u, v] = body(at, i, k(at));
        sums[0] += u;
        sums[1] += u * v;
      });
      totals.first[channel] += add_lanes(sums[0]);
      totals.second[channel] += add_lanes(sums[1]);
    });
  }

  // A tile may be cut at multiples of this many positions.
  Index granule() const { return kLanes<T>; }

 private:
  // Calls visit(channel, start, length, k) for each run, where k(at) gives the coefficients.
  template <int N, class Visit>
  void for_runs(const Tile<T> tile, Table<T> table, Visit visit) const {
    for (Index position = tile.begin, n; position < tile.end; position += n) {
      const Index row = position / after, low = position % after;
      n = std::min({tile.end - position, after - low, 2 * kLongestSum<T>});
      for (Index c = 0; c < tile.channels; ++c) {
        const auto k = coefficients<N>(table, tile.mask, [c](T* p) { return splat(p[c]); });
        visit(c, tile.offset + row * stride + c * after + low, n, [&](auto at) {
          Coefficients<T> masked = k;
          if (SELDOM(tile.mask)) masked.valid = at.load(tile.mask + position);
          return masked;
        });
      }
    }
  }
};

// The scratch that lanes need: the coefficients and two sums, for each lane of a line.
constexpr int kLaneArrays = kCoefficients + 2;

// For channels-last arrays, and those with a short `after`. Where rows are narrow, `fold` of them
// make one line. A mask needs `fold` and `after` to be 1. Lines go `together` at a time, and
// share their loads of the coefficients.
template <class T, bool Pairs = false>
struct Lanes {
  Index stride, after, fold, together;
  const Scratch<T>& scratch;  // arrays as long as a line
  Index worker;

  template <int N, class Body>
  HOT_LOOPS void map(Tile<T> tile, Table<T> table, Body given) const {
    const Body body = given;
    for_lines<N>(tile, by_lane(tile, table, N),
                 [&](Index i, Index end, Index step, auto... column) {
                   for (; i != end; i += step) (body(column.at, i, column.k), ...);
                 });
  }

  template <int N, class Body>
  HOT_LOOPS void reduce(Tile<T> tile, Table<T> table, Sums totals, Body given) const {
    const Body body = given;
    table = by_lane(tile, table, N);
    T *const sum_u = array(kCoefficients), *const sum_uv = array(kCoefficients + 1);
    const Index line = fold * tile.channels * after, block = kTermsPerSum * fold * after;
    for (const Index last = tile.end; tile.begin < last; tile.begin += block) {
      tile.end = std::min(tile.begin + block, last);
      std::fill_n(sum_u, line, 0);
      std::fill_n(sum_uv, line, 0);
      for_lines<N>(tile, table, [&](Index i, Index end, Index step, auto... column) {
        for (; i != end; i += step) (column.add(body(column.at, i, column.k)), ...);
        (column.add_to(sum_u, sum_uv), ...);
      });
      add_by_channel(tile, sum_u, totals.first);
      add_by_channel(tile, sum_uv, totals.second);
    }
  }

  Index granule() const { return after * fold; }

 private:
  // One vector of lanes, down a few lines.
  template <class Cursor>
  struct Column {
    Cursor at;
    Coefficients<T> k;
    Vec<T> u{}, uv{};

    void add(const Terms<T>& terms) { u += terms.u, uv += terms.u * terms.v; }
    void add_to(T* sum_u, T* sum_uv) const {
      const auto whole = at.padded();  // scratch has room, and a masked store is slow to read back
      whole.store(sum_u, whole.load(sum_u) + u);
      whole.store(sum_uv, whole.load(sum_uv) + uv);
    }
  };

  T* array(int i) const { return scratch[worker * kLaneArrays + i]; }

  [[gnu::noinline]] Table<T> by_lane(Tile<T> tile, Table<T> table, int count) const {
    if (fold == 1 && after == 1) return table;
    for (int i = 0; i < count; ++i) {
      T* lane = array(i);
      for (Index c = 0; c < tile.channels; ++c) lane = std::fill_n(lane, after, table[i][c]);
      for (Index row = 1; row < fold; ++row)
        lane = std::copy_n(array(i), tile.channels * after, lane);
      table[i] = array(i);
    }
    return table;
  }

  [[gnu::noinline]] void add_by_channel(Tile<T> tile, const T* lanes, double* totals) const {
    for (Index row = 0; row < fold; ++row, lanes += tile.channels * after) {
      if (after == 1) {
        for (Index c = 0; c < tile.channels; ++c) totals[c] += lanes[c];
      } else {
        for (Index c = 0; c < tile.channels; ++c)
          totals[c] = std::accumulate(lanes + c * after, lanes + (c + 1) * after, totals[c]);
      }
    }
  }

  // Calls visit(i, end, step, columns...) along each few lines, which start at i, i + step and so
  // on. Those lines are all valid or all padding.
  template <int N, class Visit>
  void for_lines(Tile<T> tile, Table<T> table, Visit visit) const {
    const Index lanes = tile.channels * after, end = tile.end / after, step = fold * stride;
    for (Index row = tile.begin / after, lines; row < end; row += lines * fold) {
      const bool is_padding = tile.mask && tile.mask[row] == 0;
      for (lines = 1; lines < together && row + (lines + 1) * fold <= end; ++lines) {
        if (tile.mask && (tile.mask[row + lines] == 0) != is_padding) break;
      }
      const Index i = tile.offset + row * stride;
      const auto column = [&](auto at) {
        const auto load = [at](T* p) { return at.load(p); };
        return Column<decltype(at)>{at, coefficients<N>(table, is_padding, load)};
      };
      for_steps<T, kSlots<kVectorsPerStep, Pairs>, Pairs>(
          std::min(fold, end - row) * lanes,
          [&](auto... at) { visit(i, i + lines * step, step, column(at)...); });
    }
  }
};

// How many of the positions from `begin` to `end` count.
template <class T>
[[gnu::noinline]] double count_valid(const T* mask, Index begin, Index end) {
  if (!mask) return end - begin;
  const auto add = [&](auto at, Vec<T>* sums) { sums[0] += at.load(mask + begin); };
  return add_lanes(sum_vectors<T, 1>(end - begin, add)[0]);
}

// The one full sweep for the moments is taken about the mean of this share of the values. That
// pilot lies within sqrt(32) deviations of the mean whatever the data, so at most 5 bits cancel.
constexpr Index kPilotShare = 32;

// Writes each channel's mean and variance to `moments`. `pilot` is scratch.
template <class Nest, class In, class T>
void measure_tile(const Nest& nest, Tile<T> tile, const In* x, Index ahead, bool center, T* pilot,
                  Sums moments) {
  const auto sum_about_pilot = [&](Tile<T> part) {
    moments.clear(part.channels);
    nest.template reduce<1>(part, {pilot}, moments, [x, ahead](auto at, Index i, auto k) {
      at.prefetch(x + i, ahead);
      Vec<T> d = at.inside(at.load(x + i) - k.mean);
      if (SELDOM(k.has_padding)) d = k.valid != 0 ? d : Vec<T>{};
      return Terms<T>{d, d};
    });
  };
  const double count = tile.count;
  std::fill_n(pilot, tile.channels, 0);
  if (center && count > 0) {
    const Index step = round_up(ceil_div(tile.end - tile.begin, kPilotShare), nest.granule());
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
}

}  // namespace jaxnorm
