// The row kernel's backward pass. One sweep adds a row to the parameters' gradients and takes its
// two means, and a second writes dx.
#include "rows.h"

namespace jaxnorm {
namespace {

// More chunks than this only add partial gradients.
constexpr Index kMostChunks = 32;
// A float32 sum over more lines than this would lose digits.
constexpr Index kLongestChunk = 4096;
// With too few lines for two chunks, a row of two strips or more is shared out by columns.
constexpr Index kStrip = 4096;

template <class In, class Out, RowKind Kind>
struct Backward : Rows<In, Out, Kind> {
  using Base = Rows<In, Out, Kind>;
  using Base::width, Base::groups, Base::rows, Base::kAny;
  using T = Wide<In>;
  using V = Vec<T>;

  // Neighbouring rows, with a lane for each.
  struct Block {
    Index first, count;
    V mean, var, rstd;
  };

  struct RowSums {
    V g, gh;
  };

  // Some columns of each row, and where their parameters' gradients go.
  struct Columns {
    Index first, count;
    T *dscale, *dbias;
  };

  explicit Backward(const Call& call)
      : Base(call),
        block_rows(std::clamp<Index>(kValuesPerBlock / width / 2 * 2, 2, kLanes<T>)),
        dy(call.input<Out>("dy", call.values)),
        dtotal(call.has("dx") ? call.optional_input<In>("dtotal", call.values) : nullptr),
        mean(call.input<T>("mean", rows)),
        var(call.input<T>("var", rows)),
        dx(call.optional_sink<In>("dx", width)),
        dskip(call.optional_result<Out>("dskip", call.values)) {}

  void run(const Call& call) {
    const Index problems = call.sizes[0], lines = call.sizes[1], line = groups * width;
    std::vector<T> copies[2];
    this->put_in_lane_order(problems, copies);
    const Index least = std::max(
        {kValuesPerPartial / 2, ceil_div(kValuesPerTask, line), problems * lines / kMostChunks});
    const Chunks chunks(problems, lines, std::min(least, kLongestChunk));
    const ParameterGrads<T> grads(call, chunks, line);
    if (chunks.count() == 1 && groups == 1 && width >= 2 * kStrip) {
      run_in_strips(call.threads, grads);
    } else {
      const auto run_one = [&](Index chunk, Index) {
        grads.clear(chunk, 0, line);
        run_chunk(chunks.problem(chunk), chunks.begin(chunk) * groups, chunks.end(chunk) * groups,
                  {0, width, grads.scale[chunk], grads.bias[chunk]});
      };
      call.threads.run({Phase(chunks.count(), run_one), grads.adding_up()});
    }
    for (T* grad : {grads.scale.result(), grads.bias.result()}) {
      if (grad) from_lane_order<In>(grad, problems * line);
    }
  }

  void run_chunk(Index problem, Index begin, Index end, Columns columns) const {
    Backward self = *this;
    self.select(problem);
    for (Index first = begin; first < end; first += block_rows) {
      const Block block = block_at(first, end);
      write_dx(self, block, gather(self, block, columns));
    }
  }

  void run_in_strips(const Threads& threads, const ParameterGrads<T>& grads) const {
    const Index strips = width / kStrip, blocks = ceil_div(rows, block_rows);
    std::vector<RowSums> sums(blocks * strips);
    const auto gather_strip = [&](Index strip, Index) {
      const Index first = strip * kStrip, count = strip + 1 < strips ? kStrip : width - first;
      grads.clear(0, first, count);
      for (Index i = 0; i < blocks; ++i) {
        sums[i * strips + strip] = gather(*this, block_at(i * block_rows, rows),
                                          {first, count, grads.scale[0], grads.bias[0]});
      }
    };
    const auto write_block = [&](Index i, Index) {
      RowSums total{};
      for (Index lane = 0; lane < block_rows; ++lane) {
        double g = 0, gh = 0;
        for (Index strip = 0; strip < strips; ++strip) {
          g += sums[i * strips + strip].g[lane];
          gh += sums[i * strips + strip].gh[lane];
        }
        total.g[lane] = g;
        total.gh[lane] = gh;
      }
      write_dx(*this, block_at(i * block_rows, rows), total);
    };
    threads.run({Phase(strips, gather_strip), Phase(blocks, write_block)});
  }

  Block block_at(Index first, Index end) const {
    const Index count = std::min(block_rows, end - first);
    const V variances = load_lanes(var + first, count);
    return {first, count, load_lanes(mean + first, count), variances,
            inverse_divisor(variances, this->options)};
  }

  struct Terms {
    V h, dz;
    Padding<V> padding;
  };

  template <class Cursor>
  Terms terms(Cursor at, Index offset, Index column, T mean, T rstd, bool is_padding) const {
    const V x = at.load(this->x + offset);
    const Padding<V> padding(x, V{});
    const V h = this->centred(is_padding ? padding.clean(x) : x, mean) * rstd;
    const V z = this->shaped(at, column, h);
    return {h, this->ending.backward(at, offset, z, at.load(dy + offset)), padding};
  }

  // Rows with the same parameters go in pairs, which halves the traffic to their gradients.
  HOT_LOOPS static RowSums gather(const Backward& given, const Block& block, Columns columns) {
    const Backward self = given;
    V g[kLanes<T>] = {}, gh[kLanes<T>] = {};
    Index i = 0, group = self.group_of(block.first);
    if constexpr (!kAny) {
      for (; self.groups == 1 && i + 2 <= block.count; i += 2) {
        self.gather_rows<2>(block, i, 0, columns, g, gh);
      }
    }
    for (; i < block.count; ++i, group = self.next_group(group)) {
      self.gather_rows<1>(block, i, group, columns, g, gh);
    }
    return {self.centers() ? isa::add_lanes_of_each(g) : V{}, isa::add_lanes_of_each(gh)};
  }

  template <int R>
  void gather_rows(const Block& block, Index i, Index group, Columns columns, V* g, V* gh) const {
    const Index start = (block.first + i) * width + columns.first;
    const Index column = group * width + columns.first;
    const bool is_padding = this->is_padding(block.first + i);
    const bool to_scale = !kAny || columns.dscale;
    const bool to_bias = kAny ? columns.dbias != nullptr : Kind == RowKind::kLayer;
    T mean[R], rstd[R];
    for (int r = 0; r < R; ++r) {
      mean[r] = block.mean[i + r];
      rstd[r] = block.rstd[i + r];
    }
    const auto sums = sum_vectors<In, 2 * R, 1>(columns.count, [&](auto at, V* sums) {
      const V scale = at.load(this->scale.data + column);
      V dscale = to_scale ? at.load(columns.dscale + column) : V{};
      V dbias = to_bias ? at.load(columns.dbias + column) : V{};
      for (int r = 0; r < R; ++r) {
        const Terms all = terms(at, start + r * width, column, mean[r], rstd[r], is_padding);
        if (kAny && dskip) at.store(dskip + start, all.dz);
        const V dz = at.fresh(all.dz), dzh = at.fresh(all.dz * all.h);
        if constexpr (Kind != RowKind::kRms) sums[2 * r] += dz * scale;
        sums[2 * r + 1] += dzh * scale;
        dscale += dzh;
        dbias += dz;
      }
      if (to_scale) at.store(columns.dscale + column, dscale);
      if (to_bias) at.store(columns.dbias + column, dbias);
    });
    for (int r = 0; r < R && !is_padding; ++r) {  // nothing flows through padding's statistics
      g[i + r] = sums[2 * r];
      gh[i + r] = sums[2 * r + 1];
    }
  }

  HOT_LOOPS static void write_dx(const Backward& given, const Block& block, const RowSums& sums) {
    const Backward self = given;
    if (!self.dx.data) return;
    const V mean_g = sums.g * self.inverse_width;
    const V mean_gh = through_divisor(sums.gh * self.inverse_width, block.var, self.options);
    Index group = self.group_of(block.first);
    for (Index i = 0; i < block.count; ++i, group = self.next_group(group)) {
      self.write_row(block.first + i, group, block.mean[i], block.rstd[i], mean_g[i], mean_gh[i]);
    }
  }

  void write_row(Index row, Index group, T mean, T rstd, T mean_g, T mean_gh) const {
    const Index offset = row * width, column = group * width,
                ahead = std::max(block_rows * width, kLeastLookahead);
    const bool is_padding = this->is_padding(row);
    const T slope = -mean_gh * rstd, shift = -mean_g * rstd;
    for_vectors<In, Base::kUnroll>(width, [&](auto at) {
      at.prefetch(this->x + offset, ahead);
      at.prefetch(dy + offset, ahead);
      at.prefetch(dx + offset, ahead);
      const auto [h, dz, padding] = terms(at, offset, column, mean, rstd, is_padding);
      const V g = dz * at.load(this->scale.data + column);
      V grad = Kind == RowKind::kRms ? (g - h * mean_gh) * rstd : g * rstd + (h * slope + shift);
      if (is_padding) grad = padding.clean(grad);
      if (dtotal) grad += at.load(dtotal + offset);
      at.store(dx + offset, grad);
    });
  }

  Index block_rows;
  const Out* dy;
  const In* dtotal;
  const T *mean, *var;
  Sink<In> dx;
  Out* dskip;
};

}  // namespace

void run_rows_backward(const Call& call) {
  const bool has_usual_results = call.has("dscale") && call.has("dbias") == call.norm.center;
  run_row_pass<Backward>(call, has_usual_results);
}

}  // namespace jaxnorm
