// The library's two entry points: the XLA FFI handler, and a question about the processor.
#include "call.h"
#include "xla/ffi/api/ffi.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace jaxnorm {
namespace {

namespace ffi = xla::ffi;

// Waking a thread takes about as long as this many values do.
constexpr Index kValuesPerThread = 1 << 17;

Dtype dtype_of(ffi::AnyBuffer buffer) {
  switch (buffer.element_type()) {
    case ffi::F16:
      return Dtype::kFloat16;
    case ffi::BF16:
      return Dtype::kBFloat16;
    case ffi::F32:
      return Dtype::kFloat32;
    case ffi::F64:
      return Dtype::kFloat64;
    default:
      return Dtype::kOther;
  }
}

// `names` has a word for each argument and then each result.
std::vector<Buffer> name_buffers(ffi::RemainingArgs args, ffi::RemainingRets results,
                                 std::string_view names) {
  std::vector<Buffer> buffers;
  const auto add = [&](ffi::AnyBuffer buffer, bool is_result) {
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(names.size(), name.size() + 1));
    buffers.push_back(
        {name, buffer.untyped_data(), dtype_of(buffer), Index(buffer.element_count()), is_result});
  };
  for (size_t i = 0; i < args.size(); ++i) add(args.get<ffi::AnyBuffer>(i).value(), false);
  for (size_t i = 0; i < results.size(); ++i) add(*results.get<ffi::AnyBuffer>(i).value(), true);
  return buffers;
}

Index checked_product(const std::vector<Index>& sizes) {
  Index product = 1;
  for (const Index size : sizes) {
    require(size > 0 && !__builtin_mul_overflow(product, size, &product), "a size", "is invalid");
  }
  return product;
}

ffi::Error dispatch(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                    std::string_view kernel, std::string_view names, ffi::Span<const int64_t> sizes,
                    ffi::Span<const double> options) try {
  Call call{name_buffers(args, results, names),
            {sizes.begin(), sizes.end()},
            {options.begin(), options.end()},
            {1, [&](std::function<void()> task) { pool.Schedule(std::move(task)); }}};
  const Index values = checked_product(call.sizes);
  require(values == call.get("x").size, "x", "has the wrong size");
  if (values >= 2 * kValuesPerThread) {
    call.threads.count = std::clamp<Index>(pool.num_threads(), 1, values / kValuesPerThread);
  }
  const auto attempt = [&](std::string_view name, size_t rank, void (*run)(const Call&)) {
    const bool match = kernel == name && sizes.size() == rank;
    if (match) run(call);
    return match;
  };
  require(attempt("rows", 3, run_rows) || attempt("columns", 4, run_columns) ||
              attempt("channels", 6, run_channels) || attempt("lrn", 3, run_lrn),
          kernel, "is not a kernel of this rank");
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxnorm: out of memory");
} catch (const std::exception& error) {
  return ffi::Error::InvalidArgument(std::string("jaxnorm: ") + error.what());
}

}  // namespace
}  // namespace jaxnorm

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxnorm_handler, jaxnorm::dispatch,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("kernel")
                                  .Attr<std::string_view>("names")
                                  .Attr<xla::ffi::Span<const int64_t>>("sizes")
                                  .Attr<xla::ffi::Span<const double>>("options"));

// Whether this processor can run the AVX2 build. To be asked of the baseline build.
extern "C" int jaxnorm_supports_avx2() {
#ifdef __x86_64__
  unsigned a, b, c, d;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
#else
  return 0;
#endif
}

#pragma GCC visibility pop
