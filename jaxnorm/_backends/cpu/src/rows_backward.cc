// The row kernel's backward pass. One sweep takes a row's two means, and a second writes every
// gradient.
#include "rows.h"

namespace jaxnorm {
namespace {

// More chunks than this only add partial gradients.
constexpr Index kMostChunks = 64;
// Where there are too few lines to share out, threads take strips of this many columns.
constexpr Index kStrip = 1024;

template <class In, class Out, RowKind Kind>
struct Backward : Rows<In, Out, Kind> {
  using Base = Rows<In, Out, Kind>;
  using Base::width, Base::groups, Base::rows, Base::kAny;
  using T = Wide<In>;
  using V = Vec<T>;

  // What the second sweep needs of each row of a block.
  struct Block {
    Index first, count;
    V mean, rstd, mean_g, mean_gh;
  };

  // Some columns of each row, and where their parameters' gradients go.
  struct Columns {
    Index first, count;
    T *dscale, *dbias;
  };

  explicit Backward(const Call& call)
      : Base(call),
        block(std::clamp<Index>(kValuesPerBlock / width / 2 * 2, 2, kLanes<T>)),
        dy(call.input<Out>("dy", call.values)),
        dtotal(call.has("dx") ? call.optional_input<In>("dtotal", call.values) : nullptr),
        mean(call.input<T>("mean", rows)),
        var(call.input<T>("var", rows)),
        dx(call.optional_sink<In>("dx", width)),
        dskip(call.optional_sink<Out>("dskip", width)) {}

  void run(const Call& call) {
    const Index problems = call.sizes[0], lines = call.sizes[1], line = groups * width;
    std::vector<T> copies[2];
    this->put_in_lane_order(problems, copies);
    const Index least = std::max(
        {kValuesPerPartial / 2, ceil_div(kValuesPerTask, line), problems * lines / kMostChunks});
    // A float32 sum over more lines than this would lose digits.
    const Chunks chunks(problems, lines, std::min(least, kTermsPerSum * kTermsPerSum / 16));
    const ParameterGrads<T> grads(call, chunks, line);
    if (chunks.count() < call.threads.count && chunks.per_problem == 1 && groups == 1 &&
        width >= 2 * kStrip) {
      run_in_strips(call, grads);
    } else {
      const auto run_one = [&](Index chunk, Index) {
        grads.clear(chunk, 0, line);
        run_chunk(*this, chunks.problem(chunk), chunks.begin(chunk) * groups,
                  chunks.end(chunk) * groups, {0, width, grads.scale[chunk], grads.bias[chunk]});
      };
      call.threads.run({Phase(chunks.count(), run_one), grads.adding_up()});
    }
    for (T* grad : {grads.scale.result(), grads.bias.result()}) {
      if (grad) from_lane_order<In>(grad, problems * line);
    }
  }

  void run_chunk(Backward self, Index problem, Index begin, Index end, Columns columns) const {
    self.select(problem);
    for (Index first = begin; first < end; first += block) {
      write_grads(self, measure(self, first, std::min(block, end - first)), columns);
    }
  }

  // The same steps on the same blocks as run_chunk, so that the results have the same bits.
  void run_in_strips(const Call& call, const ParameterGrads<T>& grads) const {
    const Index problems = call.sizes[0], lines = call.sizes[1];
    const Index per_problem = ceil_div(lines, block), strips = width / kStrip;
    std::vector<Block> blocks(problems * per_problem);
    const auto of_problem = [&](Index problem) {
      Backward self = *this;
      self.select(problem);
      return self;
    };
    const auto measure_one = [&](Index i, Index) {
      const Index problem = i / per_problem, line = i % per_problem * block;
      blocks[i] =
          measure(of_problem(problem), problem * lines + line, std::min(block, lines - line));
    };
    const auto write_one = [&](Index i, Index) {
      const Index problem = i / strips, first = i % strips * kStrip;
      const Index count = i % strips + 1 < strips ? kStrip : width - first;
      grads.clear(problem, first, count);
      for (Index j = 0; j < per_problem; ++j) {
        write_grads(of_problem(problem), blocks[problem * per_problem + j],
                    {first, count, grads.scale[problem], grads.bias[problem]});
      }
    };
    call.threads.run({Phase(blocks.size(), measure_one), Phase(problems * strips, write_one)});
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
    return {h, this->ending.backward(at, offset, this->shaped(at, column, h), at.load(dy + offset)),
            padding};
  }

  HOT_LOOPS static Block measure(const Backward& given, Index first, Index count) {
    const Backward self = given;
    const Index width = self.width;
    const V mean = load_lanes(self.mean + first, count);
    const V var = load_lanes(self.var + first, count), rstd = inverse_divisor(var, self.options);
    V sum_g[kLanes<T>] = {}, sum_gh[kLanes<T>] = {};
    Index group = self.groups == 1 ? 0 : first % self.groups;
    for (Index i = 0; self.dx.data && i < count; ++i, group = self.next_group(group)) {
      if (self.is_padding(first + i)) continue;  // nothing flows through its statistics
      const Index offset = (first + i) * width, column = group * width;
      const T row_mean = mean[i], row_rstd = rstd[i];
      const auto sums = sum_vectors<In, 2, kAny ? 1 : 2>(width, [&](auto at, V* sums) {
        const Terms terms = self.terms(at, offset, column, row_mean, row_rstd, false);
        const V g = at.fresh(terms.dz * at.load(self.scale.data + column));
        if constexpr (Kind != RowKind::kRms) sums[0] += g;
        sums[1] += g * at.fresh(terms.h);
      });
      sum_g[i] = sums[0];
      sum_gh[i] = sums[1];
    }
    const V mean_g = self.centers() ? isa::add_lanes_of_each(sum_g) * self.inverse_width : V{};
    const V mean_gh = isa::add_lanes_of_each(sum_gh) * self.inverse_width;
    return {first, count, mean, rstd, mean_g, through_divisor(mean_gh, var, self.options)};
  }

  // Rows with the same parameters go in pairs, which halves the traffic to their gradients.
  HOT_LOOPS static void write_grads(const Backward& given, const Block& block, Columns columns) {
    const Backward self = given;
    Index i = 0, group = self.groups == 1 ? 0 : block.first % self.groups;
    if constexpr (!kAny) {
      for (; self.groups == 1 && i + 2 <= block.count; i += 2)
        self.write_rows<2>(block, i, 0, columns);
    }
    for (; i < block.count; ++i, group = self.next_group(group)) {
      self.write_rows<1>(block, i, group, columns);
    }
  }

  template <int R>
  void write_rows(const Block& block, Index i, Index group, Columns columns) const {
    const Index start = (block.first + i) * width + columns.first;
    const Index column = group * width + columns.first, ahead = this->block * width;
    const bool is_padding = this->is_padding(block.first + i);
    const bool to_scale = !kAny || columns.dscale;
    const bool to_bias = kAny ? columns.dbias != nullptr : Kind == RowKind::kLayer;
    T mean[R], rstd[R], mean_g[R], mean_gh[R];
    for (int r = 0; r < R; ++r) {
      mean[r] = block.mean[i + r];
      rstd[r] = block.rstd[i + r];
      mean_g[r] = block.mean_g[i + r];
      mean_gh[r] = block.mean_gh[i + r];
    }
    for_vectors<In, R == 1 ? 1 : 2>(columns.count, [&](auto at) {
      const V scale = at.load(this->scale.data + column);
      V dscale = to_scale ? at.load(columns.dscale + column) : V{};
      V dbias = to_bias ? at.load(columns.dbias + column) : V{};
      for (int r = 0; r < R; ++r) {
        const Index offset = start + r * width;
        at.prefetch(this->x + offset, ahead);
        at.prefetch(dy + offset, ahead);
        const auto [h, dz, padding] = terms(at, offset, column, mean[r], rstd[r], is_padding);
        dscale += at.fresh(dz) * at.fresh(h);
        dbias += at.fresh(dz);
        if (kAny && dskip.data) at.store(dskip + offset, dz);
        if (kAny && !dx.data) continue;
        V grad = (dz * scale - (h * mean_gh[r] + mean_g[r])) * rstd[r];
        if (is_padding) grad = padding.clean(grad);
        if (dtotal) grad += at.load(dtotal + offset);
        at.store(dx + offset, grad);
      }
      if (to_scale) at.store(columns.dscale + column, dscale);
      if (to_bias) at.store(columns.dbias + column, dbias);
    });
  }

  Index block;
  const Out* dy;
  const In* dtotal;
  const T *mean, *var;
  Sink<In> dx;
  Sink<Out> dskip;
};

}  // namespace

void run_rows_backward(const Call& call) {
  run_row_pass<Backward>(
      call, call.has("dx") && call.has("dscale") && call.has("dbias") == call.norm.center);
}

}  // namespace jaxnorm
