// How the channel kernel cuts up x of shape (problems, outer, before, groups, width, after), whose
// statistics are (problems, outer, groups).
//
// A slab is what lies at one (problem, outer). A unit is a strip of whole groups in one slab, and
// needs nothing from other units. It is cut along its positions into tiles. The cuts depend on the
// shape alone, so the thread count cannot change a result.
#pragma once

#include "chunks.h"
#include "nests.h"

namespace jaxnorm {

struct Unit {
  Index problem, slab;
  Index first_channel, channels;
  Index first_group, groups;  // numbered through all slabs, as the statistics are
};

struct Tiling {
  // Planes shorter than this are walked by lanes, if there are rows enough to repay the setup.
  static constexpr Index kShortPlane = 32, kManyRows = 16;
  // A unit of planes has runs this long for the prefetcher, and at least this many values.
  static constexpr Index kPlaneRun = 4096, kPlaneUnitValues = 8192;
  // A unit of lanes has at most this many, so its coefficients stay in the first-level cache.
  static constexpr Index kMostLanes = 512;
  // Strips of lanes and cuts of planes fall on multiples of this, so on whole cache lines.
  static constexpr Index kAlignment = 32;
  // Rows narrower than the first are folded into lines of at least the second.
  static constexpr Index kNarrowRow = 64, kFoldedLine = 64;
  // A tile has at least this many values, and this many rows of lanes or positions of a plane.
  static constexpr Index kTileValues = 1 << 15, kTileRows = 128, kTilePositions = 2048;
  static constexpr Index kValuesBeyondCache = 1 << 20;
  static constexpr Index kMostTiles = 64;    // in a unit
  static constexpr Index kLookahead = 1024;  // values to prefetch ahead

  const Call& call;
  const Index vector_lanes;
  const Index problems = call.sizes[0], outer = call.sizes[1], before = call.sizes[2];
  const Index groups = call.sizes[3], width = call.sizes[4], after = call.sizes[5];
  const Index channels = groups * width, positions = before * after;
  const bool is_masked = call.has("mask");
  const bool by_lanes =
      is_masked ? after == 1 : after < (before >= kManyRows ? kShortPlane : vector_lanes);
  const Index unit_groups = choose_unit_groups(), unit_channels = unit_groups * width;
  const Index strips = ceil_div(groups, unit_groups), fold = choose_fold();
  const Index together = choose_together(), tile_length = choose_tile_length();
  const Index tiles = ceil_div(positions, tile_length);
  // Those that one task takes, and whose parameter gradients it adds up.
  const Chunks slabs{problems, outer, choose_slabs_per_task()};

  Unit unit(Index slab, Index strip) const {
    const Index group = strip * unit_groups, count = std::min(unit_groups, groups - group);
    return {slab / outer, slab, group * width, count * width, slab * groups + group, count};
  }

  template <class T>
  Tile<T> tile(const Unit& unit, Index index, const T* mask) const {
    const Index offset = unit.slab * channels * positions + unit.first_channel * after;
    const Index begin = index * tile_length, end = std::min(begin + tile_length, positions);
    return {offset, unit.channels, begin, end, mask ? mask + unit.slab * positions : nullptr};
  }

  // A common divisor of the starts and lengths of all runs of values that a nest visits.
  Index common_run() const {
    return by_lanes ? std::gcd(channels, unit_channels) * after : std::gcd(after, tile_length);
  }

  // How far ahead to prefetch: a page or so along a contiguous run, or else to a coming row.
  Index lookahead() const {
    const Index stride = channels * after;
    if (by_lanes) return round_up(kLookahead, together * fold * stride);
    return before == 1 || unit_channels * after >= kPlaneRun ? kLookahead : stride;
  }

  Index statistics() const { return problems * outer * groups; }

 private:
  Index choose_unit_groups() const {
    const Index lanes = width * after;
    if (!by_lanes) {
      return std::min(groups,
                      std::max(ceil_div(kPlaneRun, lanes), kPlaneUnitValues / (width * positions)));
    }
    const Index strips = ceil_div(groups * lanes, kMostLanes);
    const Index aligned = lanes >= kAlignment ? 1 : kAlignment / std::gcd(lanes, kAlignment);
    return std::min(groups, round_up(ceil_div(groups, strips), aligned));
  }

  Index choose_fold() const {
    const Index lanes = channels * after;
    const bool fills_vectors = lanes >= (lanes % vector_lanes ? 2 * kNarrowRow : kNarrowRow);
    if (!by_lanes || is_masked || strips > 1 || fills_vectors) return 1;
    const Index whole_vectors = vector_lanes / std::gcd(lanes, vector_lanes);
    return std::min(round_up(ceil_div(kFoldedLine, lanes), whole_vectors),
                    ceil_div(before, kManyRows));
  }

  // Lines that are a multiple of half a page apart compete for a few sets of the first-level cache,
  // and evict what was prefetched for them. Main memory is fastest for steps of about 1 KB.
  Index choose_together() const {
    const Index line = fold * channels * after * bytes_of(call.get("x").dtype);
    if (line % 2048 == 0 && call.values >= kValuesBeyondCache) return 2;
    return line <= (call.values < 4 * kValuesBeyondCache ? 512 : 128) ? 8 : 4;
  }

  Index choose_tile_length() const {
    const Index least = std::max(ceil_div(kTileValues, unit_channels),
                                 by_lanes ? kTileRows * after : kTilePositions);
    const Index even = ceil_div(positions, std::clamp<Index>(positions / least, 1, kMostTiles));
    if (by_lanes) return round_up(even, together * fold * after);
    return round_up(even, even >= after ? after : kAlignment);
  }

  Index choose_slabs_per_task() const {
    if (tiles > 1) return 1;
    return std::max(ceil_div(kValuesPerPartial, positions),
                    kValuesPerTask / (unit_channels * positions));
  }
};

// The four sweeps over a tile are all of the channel kernel that depends on the dtypes. kMeasure
// writes each channel's mean and variance to the sums, and overwrites the table. kSumGrads adds to
// its sums of dz and of dz * h.
enum class Sweep { kMeasure, kWriteY, kSumGrads, kWriteDx };
template <class T>
using TileSweeper = std::function<void(Sweep, Tile<T>, Table<T>, Sums, Index worker)>;

// Takes the call's buffers of the size of x. `lines` is the scratch for `Lanes`.
template <class T>
TileSweeper<T> make_sweeper(const Call& call, const Tiling& tiling, const Scratch<T>& lines);

}  // namespace jaxnorm
