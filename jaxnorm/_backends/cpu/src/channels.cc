// Batch, group and instance norm: parameters are per channel, statistics per group of channels.
//
// Every operation takes each unit through four steps: prepare, gather sums over each tile, combine
// them, and emit each tile. This file has those steps and their schedule. It touches no array of
// the size of x: tiles.cc does that.
#include "tiles.h"

namespace jaxnorm {
namespace {

// With at least this many units for each thread, the last one to finish keeps few others waiting.
constexpr Index kUnitsPerThread = 4;

template <class T>
class Channels {
 public:
  explicit Channels(const Call& call)
      : call_(call),
        op_(call.operation),
        tiling_(call, kLanes<T>),
        tasks_(tiling_.slabs.count() * tiling_.strips),
        workers_(call.threads.workers(tasks_ * tiling_.tiles)),
        unit_by_unit_(tiling_.tiles == 1 || tasks_ >= kUnitsPerThread * workers_ || workers_ == 1),
        slots_(unit_by_unit_ ? workers_ : tasks_),
        tables_((slots_ + workers_) * kCoefficients, tiling_.unit_channels),
        sums_(slots_ * tiling_.tiles * 2, tiling_.unit_channels + 1),
        lines_(tiling_.by_lanes ? call.threads.count * kLaneArrays : 0,
               tiling_.fold * tiling_.unit_channels * tiling_.after),
        sweeps_(make_tile_sweeps(call, tiling_, lines_)),
        mask_(call.optional_input<T>("mask", call.values / tiling_.channels)),
        grads_(call, tiling_.slabs, tiling_.channels) {
    const Index n = tiling_.statistics();
    if (op_ != Operation::kMoments) {
      scale_ = call.parameter<T>("scale", tiling_.problems, tiling_.channels);
      bias_ = call.parameter<T>("bias", tiling_.problems, tiling_.channels);
      require(scale_.data && bias_.data, "a parameter", "is missing");
    }
    if (op_ == Operation::kSums) {
      sum_g_ = call.result<T>("sum_g", n);
      sum_gh_ = call.result<T>("sum_gh", n);
    }
    if (op_ == Operation::kInputGrad) {
      mean_g_ = call.input<T>("mean_g", n);
      mean_gh_ = call.input<T>("mean_gh", n);
    }
    require(sums_grads() || !(call.has("dscale") || call.has("dbias")), "a parameter's gradient",
            "is not a result of this operation");
  }

  void run() const { unit_by_unit_ ? run_unit_by_unit() : run_step_by_step(); }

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
    call_.threads.run({Phase(tasks_, run_task), adding_up()});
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
                       adding_up()});
  }

  Phase adding_up() const { return sums_grads() ? grads_.adding_up() : Phase(); }

  bool sums_grads() const { return op_ == Operation::kBackward || op_ == Operation::kSums; }

  void prepare(const Work& work) const {
    if (!call_.measures()) fill_table(work);
  }

  void gather(const Work& work, Index index, Index worker) const {
    const Tile<T> tile = tiling_.tile(work.unit, index, mask_);
    if (call_.measures()) {
      count(work, index) =
          sweeps_->measure(tile, table(slots_ + worker), sums(work, index), worker);
    } else if (sums_grads()) {
      count(work, index) = count_valid(tile.mask, tile.begin, tile.end);
      sums(work, index).clear(tile.channels);
      sweeps_->sum_grads(tile, table(work.slot), sums(work, index), worker);
    }
  }

  void combine(const Work& work) const {
    if (call_.measures()) pool_moments(work);
    if (op_ == Operation::kForward) fill_table(work);
    if (sums_grads()) pool_grads(work);
    if (op_ == Operation::kInputGrad) {
      const Index first = work.unit.first_group;
      set_backflow(work, mean_g_ + first, mean_gh_ + first, 1);
    }
  }

  void emit(const Work& work, Index index, Index worker) const {
    const Tile<T> tile = tiling_.tile(work.unit, index, mask_);
    if (writes_y_) sweeps_->write_y(tile, table(work.slot), worker);
    if (writes_dx_) sweeps_->write_dx(tile, table(work.slot), worker);
  }

  // The coefficients that come from the statistics and the parameters.
  void fill_table(const Work& work) const {
    const Unit& unit = work.unit;
    const Table<T> k = table(work.slot);
    const double epsilon = call_.norm.epsilon;
    for_vectors<T>(unit.groups, [&](auto at) {
      at.store(k[kRstd], inverse_deviation(at.load(stored_.var + unit.first_group), epsilon));
    });
    to_channels(unit, k[kRstd], k[kRstd]);
    to_channels(unit, stored_.mean + unit.first_group, k[kMean]);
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
    if (n == 0) std::fill_n(var, unit.groups, 1);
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
    add_to_parameter(unit, dz, grads_.bias[work.chunk]);
    add_to_parameter(unit, dzh, grads_.scale[work.chunk]);
    to_scaled_groups(unit, dz);
    to_scaled_groups(unit, dzh);
    if (op_ == Operation::kSums) {
      std::copy_n(dz, unit.groups, sum_g_ + unit.first_group);
      std::copy_n(dzh, unit.groups, sum_gh_ + unit.first_group);
      return;
    }
    set_backflow(work, dz, dzh, 1 / std::max(n * tiling_.width, 1.0));
    // A lone value is its own mean. Its dx is zero, and not what a fused multiply-add leaves.
    if (tiling_.positions * tiling_.width == 1 && n == 1 && call_.norm.center) {
      for (const int i : {kSlope, kOffset, kScale}) {
        T* const coefficient = table(work.slot)[i];
        for (Index c = 0; c < unit.channels; ++c) coefficient[c] *= 0;  // keeps NaN
      }
    }
  }

  // The part of dx that flows through the statistics. Each group's means are its sums * `factor`.
  template <class Sum>
  void set_backflow(const Work& work, const Sum* g, const Sum* gh, double factor) const {
    const Unit& unit = work.unit;
    const Table<T> k = table(work.slot);
    const double g_factor = call_.norm.center ? factor : 0;
    for (Index i = 0; i < unit.groups; ++i) k[kSlope][i] = -gh[i] * factor;
    for (Index i = 0; i < unit.groups; ++i) k[kOffset][i] = -g[i] * g_factor;
    for (T* const coefficient : {k[kSlope], k[kOffset]}) {
      to_channels(unit, coefficient, coefficient);
      for (Index c = 0; c < unit.channels; ++c) coefficient[c] *= k[kRstd][c];
    }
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

  // Repeats each group's value for its channels. The two arrays may be one.
  void to_channels(const Unit& unit, const T* by_group, T* by_channel) const {
    const Index width = tiling_.width;
    if (width == 1) {
      if (by_group != by_channel) std::copy_n(by_group, unit.groups, by_channel);
      return;
    }
    for (Index g = unit.groups; g-- > 0;)
      std::fill_n(by_channel + g * width, width, T(by_group[g]));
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
  const Operation op_;
  const bool writes_y_ = call_.has("y"), writes_dx_ = call_.has("dx");
  const Tiling tiling_;
  const Index tasks_, workers_;
  const bool unit_by_unit_;
  const Index slots_;
  const Scratch<T> tables_;  // for each slot, and then one for each worker's pilots
  const Scratch<double> sums_;
  const Scratch<T> lines_;
  const std::unique_ptr<TileSweeps<T>> sweeps_;
  const T* const mask_;
  const ParameterGrads<T> grads_;
  Parameter<T> scale_{}, bias_{};
  const StoredMoments<T> stored_ = call_.moments<T>(tiling_.statistics());
  const T *mean_g_ = nullptr, *mean_gh_ = nullptr;
  T *sum_g_ = nullptr, *sum_gh_ = nullptr;
};

template <class T>
void run_typed(const Call& call) {
  const Channels<T> channels(call);
  call.require_all_used();
  channels.run();
}

}  // namespace

void run_channels(const Call& call) {
  call.require_operation({Operation::kForward, Operation::kBackward, Operation::kMoments,
                          Operation::kApply, Operation::kSums, Operation::kInputGrad});
  call.get("x").dtype == Dtype::kFloat64 ? run_typed<double>(call) : run_typed<float>(call);
}

}  // namespace jaxnorm
