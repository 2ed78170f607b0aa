// Batch, group and instance norm: parameters are per channel, statistics per group of channels.
//
// Every operation takes each unit through four steps: prepare, gather sums over each tile, combine
// them, and emit each tile. This file has those steps and their schedule. It touches no array of
// the size of x: tiles.cc does that.
#include "tiling.h"

namespace jaxnorm {
namespace {

// With at least this many units for each thread, the last one to finish keeps few others waiting.
constexpr Index kUnitsPerThread = 4;

template <class T>
class Channels {
 public:
  explicit Channels(const Call& call) : call_(call) {}

  void run() const {
    require((scale_[0] && bias_[0]) || op_ == kMoments, "a parameter", "is missing");
    require(sums_grads() || !(grads_.scale(0) || grads_.bias(0)), "a parameter's gradient",
            "is not a result of this operation");
    call_.require_all_used();
    unit_by_unit_ ? run_unit_by_unit() : run_step_by_step();
  }

 private:
  // A unit, the chunk of slabs that it is in, and the slot of scratch that its steps share.
  struct Work {
    Unit unit;
    Index chunk, slot;
  };

  void run_unit_by_unit() const {
    const auto run_task = [&](Index task, Index worker) {
      const Index chunk = task / tiling_.strips;
      for (Index slab = tiling_.slabs.begin(chunk); slab < tiling_.slabs.end(chunk); ++slab) {
        const Work work{tiling_.unit(slab, task % tiling_.strips), chunk, worker};
        prepare(work);
        for (Index tile = 0; tile < tiling_.tiles; ++tile) gather(work, tile, worker);
        combine(work);
        for (Index tile = 0; tile < tiling_.tiles; ++tile) emit(work, tile, worker);
      }
    };
    call_.threads.run({Phase(tasks_, run_task), grads_.adding_up()});
  }

  // Too few units to keep the threads busy: all take each step together. A chunk is one slab.
  void run_step_by_step() const {
    const auto work = [&](Index task) {
      const Index slab = task / tiling_.strips;
      return Work{tiling_.unit(slab, task % tiling_.strips), slab, task};
    };
    // Neighbouring tasks are neighbours in memory.
    const auto on_tile = [&](auto step) {
      return [=](Index i, Index worker) {
        const Index strips = tiling_.strips, slab = i / strips / tiling_.tiles;
        (this->*step)(work(slab * strips + i % strips), i / strips % tiling_.tiles, worker);
      };
    };
    const auto gather_one = on_tile(&Channels::gather), emit_one = on_tile(&Channels::emit);
    const auto combine_one = [&](Index task, Index) { combine(work(task)); };
    for (Index task = 0; task < tasks_; ++task) prepare(work(task));
    const Index tiles = tasks_ * tiling_.tiles;
    call_.threads.run({Phase(tiles, gather_one), Phase(tasks_, combine_one), Phase(tiles, emit_one),
                       grads_.adding_up()});
  }

  bool sums_grads() const { return op_ == kBackward || op_ == kSums; }

  void prepare(const Work& work) const {
    if (!call_.measures()) fill_table(work);
  }

  void gather(const Work& work, Index index, Index worker) const {
    if (!call_.measures() && !sums_grads()) return;
    Tile<T> tile = tiling_.tile(work.unit, index, mask_);
    const Sums totals = sums(work, index);
    count(work, index) = tile.count = count_valid(tile.mask, tile.begin, tile.end);
    if (call_.measures()) {
      sweep_(Sweep::kMeasure, tile, table(slots_ + worker), totals, worker);
    } else {
      totals.clear(tile.channels);
      sweep_(Sweep::kSumGrads, tile, table(work.slot), totals, worker);
    }
  }

  void combine(const Work& work) const {
    if (call_.measures()) pool_moments(work);
    if (op_ == kForward) fill_table(work);
    if (sums_grads()) pool_grads(work);
    if (op_ == kInputGrad) {
      const Index first = work.unit.first_group;
      set_means(work, mean_g_ + first, mean_gh_ + first, T(1));
    }
  }

  void emit(const Work& work, Index index, Index worker) const {
    const Tile<T> tile = tiling_.tile(work.unit, index, mask_);
    if (writes_y_) sweep_(Sweep::kWriteY, tile, table(work.slot), {}, worker);
    if (writes_dx_) sweep_(Sweep::kWriteDx, tile, table(work.slot), {}, worker);
  }

  // The coefficients that come from the statistics and the parameters.
  void fill_table(const Work& work) const {
    const Unit& unit = work.unit;
    const Table<T> k = table(work.slot);
    for_vectors<T>(unit.groups, [&](auto at) {
      at.store(k[kRstd], inverse_deviation(at.load(stored_.var + unit.first_group), call_.norm));
    });
    to_channels(unit, k[kRstd], T(1), k[kRstd]);
    to_channels(unit, stored_.mean + unit.first_group, T(1), k[kMean]);
    std::copy_n(scale_[unit.problem] + unit.first_channel, unit.channels, k[kScale]);
    std::copy_n(bias_[unit.problem] + unit.first_channel, unit.channels, k[kBias]);
  }

  // Pools each channel's tiles about the first mean, and then each group's channels.
  void pool_moments(const Work& work) const {
    const Unit& unit = work.unit;
    const auto [mean, var] = sums(work, 0);
    double n = count(work, 0);
    for (Index tile = 1; tile < tiling_.tiles; ++tile) {
      if (count(work, tile) == 0) continue;
      n += count(work, tile);
      const double share = count(work, tile) / n;
      const Sums more = sums(work, tile);
      for (Index c = 0; c < unit.channels; ++c) {
        const double gap = more.first[c] - mean[c];
        mean[c] += share * gap;
        var[c] += share * (more.second[c] - var[c] + (1 - share) * gap * gap);
      }
    }
    const Index width = tiling_.width;
    for (Index g = 0; width > 1 && g < unit.groups; ++g) {
      double sum = 0, squares = 0;
      for (Index c = g * width; c < (g + 1) * width; ++c) {
        const double gap = mean[c] - mean[g * width];
        sum += gap;
        squares += gap * gap + var[c];
      }
      const Moments<double> group(mean[g * width], sum, squares, 1.0 / width);
      mean[g] = group.mean;
      var[g] = group.var;
    }
    if (n == 0) fill_empty(call_.norm, mean, var, unit.groups, [](Index) { return 0; });
    std::copy_n(mean, unit.groups, stored_.mean + unit.first_group);
    std::copy_n(var, unit.groups, stored_.var + unit.first_group);
  }

  // From the tiles' sums to the parameters' gradients, and to each group's sums of g and g * h.
  void pool_grads(const Work& work) const {
    const Unit& unit = work.unit;
    const auto [dz, dzh] = sums(work, 0);
    double n = count(work, 0);
    for (Index tile = 1; tile < tiling_.tiles; ++tile) {
      n += count(work, tile);
      const Sums more = sums(work, tile);
      for (Index c = 0; c < unit.channels; ++c) dz[c] += more.first[c];
      for (Index c = 0; c < unit.channels; ++c) dzh[c] += more.second[c];
    }
    if (unit.slab == tiling_.slabs.begin(work.chunk)) {
      grads_.clear(work.chunk, unit.first_channel, unit.channels);
    }
    add_to_parameter(unit, dz, grads_.bias(work.chunk));
    add_to_parameter(unit, dzh, grads_.scale(work.chunk));
    to_scaled_groups(unit, dz);
    to_scaled_groups(unit, dzh);
    if (op_ == kSums) {
      std::copy_n(dz, unit.groups, sum_g_ + unit.first_group);
      std::copy_n(dzh, unit.groups, sum_gh_ + unit.first_group);
      return;
    }
    set_means(work, dz, dzh, 1 / std::max(n * tiling_.width, 1.0));
    // A lone value is its own mean. Its dx is zero, and not what a fused multiply-add leaves.
    if (tiling_.positions * tiling_.width == 1 && n == 1 && call_.norm.center) {
      for (const int i : {kMeanG, kMeanGh, kScale}) {
        T* const coefficient = table(work.slot)[i];
        for (Index c = 0; c < unit.channels; ++c) coefficient[c] *= 0;  // keeps NaN
      }
    }
  }

  // Each group's means of g and of g * h are its sums, times `share`.
  template <class Sum>
  void set_means(const Work& work, const Sum* g, const Sum* gh, Sum share) const {
    const Table<T> k = table(work.slot);
    to_channels(work.unit, g, call_.norm.center ? share : 0, k[kMeanG]);
    to_channels(work.unit, gh, share, k[kMeanGh]);
  }

  void add_to_parameter(const Unit& unit, const double* sums, T* grad) const {
    for (Index c = 0; grad && c < unit.channels; ++c) grad[unit.first_channel + c] += sums[c];
  }

  // Multiplies each channel's sum by its scale and adds up each group's, in place.
  void to_scaled_groups(const Unit& unit, double* sums) const {
    const T* const scale = scale_[unit.problem] + unit.first_channel;
    const Index width = tiling_.width;
    for (Index c = 0; c < unit.channels; ++c) sums[c] *= scale[c];
    for (Index g = 0; width > 1 && g < unit.groups; ++g) {
      sums[g] = std::accumulate(sums + g * width, sums + (g + 1) * width, 0.0);
    }
  }

  // Repeats each group's value, times `factor`, for its channels. The two arrays may be one.
  template <class U>
  void to_channels(const Unit& unit, const U* by_group, U factor, T* by_channel) const {
    const Index width = tiling_.width;
    for (Index g = 0; g < unit.groups; ++g) by_channel[g] = by_group[g] * factor;
    for (Index g = unit.groups; width > 1 && g-- > 0;) {
      std::fill_n(by_channel + g * width, width, T(by_channel[g]));
    }
  }

  Table<T> table(Index slot) const {
    Table<T> table;
    for (int i = 0; i < kCoefficients; ++i) table[i] = tables_[slot * kCoefficients + i];
    return table;
  }

  Sums sums(const Work& work, Index tile) const {
    const Index first = 2 * (work.slot * tiling_.tiles + tile);
    return {sums_[first], sums_[first + 1]};
  }

  // How many of a tile's positions count. It is kept after the tile's sums.
  double& count(const Work& work, Index tile) const {
    return sums(work, tile).first[tiling_.unit_channels];
  }

  const Call& call_;
  const Name op_ = call_.operation;
  const bool writes_y_ = call_.has("y"), writes_dx_ = call_.has("dx");
  const Tiling tiling_{call_, kLanes<T>};
  const Index tasks_ = tiling_.slabs.count() * tiling_.strips, n_ = tiling_.statistics();
  const Index workers_ = call_.threads.workers(tasks_ * tiling_.tiles);
  const bool unit_by_unit_ =
      tiling_.tiles == 1 || tasks_ >= kUnitsPerThread * workers_ || workers_ == 1;
  const Index slots_ = unit_by_unit_ ? workers_ : tasks_;
  // A table for each slot, and then one for each worker's pilots.
  const Scratch<T> tables_{(slots_ + workers_) * kCoefficients, tiling_.unit_channels};
  const Scratch<double> sums_{slots_ * tiling_.tiles * 2, tiling_.unit_channels + 1};
  const Scratch<T> lines_{tiling_.by_lanes ? call_.threads.count * kLaneArrays : 0,
                          tiling_.fold * tiling_.unit_channels * tiling_.after};
  const TileSweeper<T> sweep_ = make_sweeper(call_, tiling_, lines_);
  const T* const mask_ = call_.optional_input<T>("mask", call_.values / tiling_.channels);
  const ParameterGrads<T> grads_{call_, tiling_.slabs, tiling_.channels};
  const Parameter<T> scale_{call_, "scale", tiling_.channels},
      bias_{call_, "bias", tiling_.channels};
  const StoredMoments<T> stored_{call_, n_};
  const T* const mean_g_ = op_ == kInputGrad ? call_.input<T>("mean_g", n_) : nullptr;
  const T* const mean_gh_ = op_ == kInputGrad ? call_.input<T>("mean_gh", n_) : nullptr;
  T* const sum_g_ = op_ == kSums ? call_.result<T>("sum_g", n_) : nullptr;
  T* const sum_gh_ = op_ == kSums ? call_.result<T>("sum_gh", n_) : nullptr;
};

}  // namespace

void run_channels(const Call& call) {
  call.require_operation({kForward, kBackward, kMoments, kApply, kSums, kInputGrad});
  call.get("x").dtype == Dtype::kFloat64 ? Channels<double>(call).run()
                                         : Channels<float>(call).run();
}

}  // namespace jaxnorm
