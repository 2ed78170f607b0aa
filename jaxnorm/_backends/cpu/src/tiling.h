// How the channel kernels cut up and schedule x of shape
// (problems, outer, before, groups, width, after), whose statistics are (problems, outer, groups).
//
// A unit is a run of whole groups in one slab, that is, at one (problem, outer). It needs nothing
// from other units. It is cut into chunks of positions, and a unit's chunk is a tile. The cuts
// depend on the shape alone, so the thread count cannot change a result.
#pragma once

#include "tiles.h"

namespace jaxnorm {

struct Unit {
  Index problem, slab;
  Index first_channel, channels;
  Index first_group, groups;  // numbered through all slabs, as the statistics are
};

template <class T>
class Tiling {
 public:
  explicit Tiling(const Call& call)
      : problems(call.sizes[0]),
        outer(call.sizes[1]),
        groups(call.sizes[3]),
        width(call.sizes[4]),
        channels(groups * width),
        positions(call.sizes[2] * call.sizes[5]),
        after_(call.sizes[5]),
        by_lanes_(after_ < (call.sizes[2] >= 16 ? 32 : kLanes<T>)),
        unit_groups_(choose_unit_groups()),
        units_(problems * outer * ceil_div(groups, unit_groups_)),
        fold_(by_lanes_ && unit_groups_ == groups
                  ? LaneWalker<T>::fold_for(channels * after_, call.sizes[2])
                  : 1),
        chunk_length_(choose_chunk_length()),
        chunks(ceil_div(positions, chunk_length_)),
        threads_(call.threads),
        workers_(threads_.workers(units_ * chunks)),
        unit_by_unit_(chunks == 1 || units_ >= 4 * workers_ || units_ % workers_ == 0),
        slots_(unit_by_unit_ ? workers_ : units_),
        tables_(slots_ * kCoefficients, unit_channels()),
        partial_(slots_ * chunks * 2, unit_channels()),
        pilots_(workers_, unit_channels()),
        lines_(by_lanes_ ? workers_ * LaneWalker<T>::kScratchArrays : 0,
               fold_ * unit_channels() * after_) {}

  // What the steps of one unit hand on to each other.
  struct Workspace {
    Table<T> table;
    const Scratch<double>& partial;
    Index base;

    double* first(Index chunk) const { return partial[base + 2 * chunk]; }
    double* second(Index chunk) const { return partial[base + 2 * chunk + 1]; }
  };

  using TileStep = std::function<void(Tile, Index chunk, const Workspace&, Index worker)>;
  using UnitStep = std::function<void(const Unit&, const Workspace&)>;

  // For each unit: prepare, gather every tile, combine, emit every tile. Steps may be null.
  // Tiles are emitted last to first, which finds the most of them still in the cache.
  void run(UnitStep prepare, TileStep gather, UnitStep combine, TileStep emit) const {
    const auto on_unit = [&](const UnitStep& step, Index index, Index slot) {
      if (step) step(unit(index), workspace(slot));
    };
    const auto on_tile = [&](const TileStep& step, Index index, Index chunk, Index slot, Index w) {
      step(tile(unit(index), chunk), chunk, workspace(slot), w);
    };
    if (unit_by_unit_) {
      return threads_.run(units_, [&](Index index, Index w) {
        on_unit(prepare, index, w);
        for (Index chunk = 0; gather && chunk < chunks; ++chunk)
          on_tile(gather, index, chunk, w, w);
        on_unit(combine, index, w);
        for (Index chunk = chunks; emit && chunk-- > 0;) on_tile(emit, index, chunk, w, w);
      });
    }
    // Too few units to keep the threads busy: all threads take each step together.
    const Index tiles = units_ * chunks;
    const auto on_tiles = [&](const TileStep& step, bool reversed) {
      threads_.run(step ? tiles : 0, [&](Index task, Index w) {
        const Index i = reversed ? tiles - 1 - task : task;
        on_tile(step, i % units_, i / units_, i % units_, w);
      });
    };
    for (Index index = 0; index < units_; ++index) on_unit(prepare, index, index);
    on_tiles(gather, false);
    for (Index index = 0; index < units_; ++index) on_unit(combine, index, index);
    on_tiles(emit, true);
  }

  template <class In, class Body>
  void with_walker(Index worker, Body body) const {
    by_lanes_ ? body(LaneWalker<In>{channels * after_, after_, fold_, lines_, worker})
              : body(PlaneWalker<In>{channels * after_, after_});
  }

  // A common divisor of the starts and lengths of all runs of values that a walker visits.
  Index common_run() const {
    return by_lanes_ ? std::gcd(channels, unit_channels()) * after_
                     : std::gcd(after_, chunk_length_);
  }
  // How far ahead to prefetch: a page or so along a contiguous run, or else to a coming row.
  Index lookahead() const {
    const Index stride = channels * after_, distance = 1024;
    if (by_lanes_) return round_up(distance, 4 * fold_ * stride);
    return positions == after_ || unit_channels() * after_ >= 4 * distance ? distance : stride;
  }

  T* pilot(Index worker) const { return pilots_[worker]; }
  Index positions_in(Index chunk) const {
    return std::min(chunk_length_, positions - chunk * chunk_length_);
  }
  Index values() const { return problems * outer * channels * positions; }
  Index statistics() const { return problems * outer * groups; }

  const Index problems, outer, groups, width, channels, positions;

 private:
  Index choose_unit_groups() const {
    const Index lanes = width * after_;
    // Planes: long enough runs for the prefetcher, and enough work to be worth a task.
    if (!by_lanes_) {
      return std::min(groups, std::max(ceil_div(4096, lanes), 8192 / (width * positions)));
    }
    // Lanes: few enough that their coefficients stay in the first-level cache.
    const Index strips = ceil_div(groups * lanes, 1024);
    const Index whole_lines = lanes >= 32 ? 1 : 32 / std::gcd<Index>(lanes, 32);
    return std::min(groups, round_up(ceil_div(groups, strips), whole_lines));
  }

  Index choose_chunk_length() const {
    const Index least =
        std::max(ceil_div(1 << 16, unit_channels()), by_lanes_ ? 256 * after_ : 2048);
    const Index even = ceil_div(positions, std::clamp<Index>(positions / least, 1, 256));
    return round_up(even, by_lanes_ ? 4 * fold_ * after_ : even >= after_ ? after_ : 64);
  }

  Index unit_channels() const { return unit_groups_ * width; }

  Unit unit(Index index) const {
    const Index per_slab = ceil_div(groups, unit_groups_), slab = index / per_slab;
    const Index group = index % per_slab * unit_groups_;
    const Index count = std::min(unit_groups_, groups - group);
    return {slab / outer, slab, group * width, count * width, slab * groups + group, count};
  }

  Tile tile(const Unit& unit, Index chunk) const {
    const Index offset = unit.slab * channels * positions + unit.first_channel * after_;
    const Index begin = chunk * chunk_length_;
    return {offset, unit.channels, begin, begin + positions_in(chunk)};
  }

  Workspace workspace(Index slot) const {
    Table<T> table;
    for (int i = 0; i < kCoefficients; ++i) table[i] = tables_[slot * kCoefficients + i];
    return {table, partial_, slot * chunks * 2};
  }

  const Index after_;
  const bool by_lanes_;
  const Index unit_groups_, units_, fold_, chunk_length_;

 public:
  const Index chunks;

 private:
  const Threads& threads_;
  const Index workers_;
  const bool unit_by_unit_;
  const Index slots_;
  const Scratch<T> tables_;
  const Scratch<double> partial_;
  const Scratch<T> pilots_, lines_;
};

}  // namespace jaxnorm
