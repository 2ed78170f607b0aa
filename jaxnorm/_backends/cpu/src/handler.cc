// The library's entry points: the XLA FFI handler, its version, and a question about the processor.
#include "call.h"
#include "xla/ffi/api/ffi.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace jaxnorm {
namespace {

namespace ffi = xla::ffi;

// Waking a thread takes about as long as this many values do.
constexpr Index kValuesPerThread = 1 << 15;

template <class T>
using Named = std::pair<Name, T>;

constexpr Named<Activation> kActivations[] = {
    {"none", Activation::kNone}, {"relu", Activation::kRelu}, {"silu", Activation::kSilu}};
constexpr Named<Policy> kPolicies[] = {{"layer", Policy::kLayer},
                                       {"joined", Policy::kJoined},
                                       {"exact", Policy::kExact},
                                       {"floored", Policy::kFloored}};
constexpr Named<EpsilonRule> kEpsilonRules[] = {{"max", EpsilonRule::kMax},
                                                {"outside", EpsilonRule::kOutside}};

// A call's attributes. Each must be there with its type, and none may be left over.
class Attributes {
 public:
  explicit Attributes(ffi::Dictionary given) : given_(given) {}

  bool are_left() const { return taken_ < given_.size(); }
  bool has(std::string_view name) const { return are_left() && given_.contains(name); }

  template <class T>
  T take(std::string_view name) {
    const auto value = given_.get<T>(name);
    require(value.has_value(), name, "is missing, or has the wrong type");
    ++taken_;
    return value.value();
  }

  template <class T, size_t N>
  T choose(std::string_view name, const Named<T> (&known)[N]) {
    const Name text = take<std::string_view>(name);
    const auto* match = std::find_if(known, known + N, [&](auto& k) { return k.first == text; });
    require(match != known + N, name, "has an unknown value");
    return match->second;
  }

 private:
  ffi::Dictionary given_;
  size_t taken_ = 0;
};

Dtype dtype_of(std::string_view name, ffi::AnyBuffer buffer) {
  const ffi::DataType type = buffer.element_type();
  if (type == ffi::F16) return Dtype::kFloat16;
  if (type == ffi::BF16) return Dtype::kBFloat16;
  if (type == ffi::F32) return Dtype::kFloat32;
  require(type == ffi::F64, name, "has the wrong dtype");
  return Dtype::kFloat64;
}

// `names` has a word for each argument and then each result.
void add_buffers(Call& call, ffi::RemainingArgs args, ffi::RemainingRets results,
                 std::string_view names) {
  const auto add = [&](ffi::AnyBuffer buffer, bool is_result) {
    const std::string_view name =
        names.substr(0, std::find(names.begin(), names.end(), ' ') - names.begin());
    names.remove_prefix(std::min(names.size(), name.size() + 1));
    call.add({name, buffer.untyped_data(), dtype_of(name, buffer), Index(buffer.element_count()),
              is_result, false});
  };
  for (size_t i = 0; i < args.size(); ++i) add(args.get<ffi::AnyBuffer>(i).value(), false);
  for (size_t i = 0; i < results.size(); ++i) add(*results.get<ffi::AnyBuffer>(i).value(), true);
}

void set_sizes(Call& call, ffi::Span<const int64_t> sizes, size_t rank) {
  require(sizes.size() == rank, "sizes", "does not have the kernel's rank");
  call.values = 1;
  for (size_t i = 0; i < rank; ++i) {
    call.sizes[i] = sizes[i];
    require(sizes[i] > 0 && !__builtin_mul_overflow(call.values, sizes[i], &call.values), "a size",
            "is invalid");
  }
  require(call.values == call.get("x").size, "x", "has the wrong size");
}

void set_options(Call& call, Attributes& attributes) {
  if (call.operation == kLrnForward || call.operation == kLrnBackward) {
    call.window = {attributes.take<int64_t>("before"), attributes.take<int64_t>("after"),
                   attributes.take<double>("k"), attributes.take<double>("alpha"),
                   attributes.take<double>("beta")};
  } else {
    call.norm = {attributes.take<double>("epsilon"), attributes.take<bool>("center"),
                 attributes.choose("activation", kActivations),
                 attributes.choose("policy", kPolicies)};
  }
}

ffi::Error dispatch(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                    ffi::Dictionary given) try {
  Attributes attributes(given);
  require(attributes.take<int64_t>("version") == kContractVersion, "version",
          "is another than the kernels'; compile the program again with this jaxnorm");
  const Kernel kernel = attributes.choose("kernel", kKernels);
  Call call{};
  call.operation = attributes.take<std::string_view>("operation");
  add_buffers(call, args, results, attributes.take<std::string_view>("buffers"));
  set_sizes(call, attributes.take<ffi::Span<const int64_t>>("sizes"), kernel.rank);
  set_options(call, attributes);
  if (kernel.run == run_rows && attributes.has("epsilon_rule")) {
    call.norm.epsilon_rule = attributes.choose("epsilon_rule", kEpsilonRules);
  }
  require(!attributes.are_left(), "an attribute", "is unknown");
  call.threads = {1, [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
  if (call.values >= 2 * kValuesPerThread) {
    call.threads.count = std::clamp<Index>(pool.num_threads(), 1, call.values / kValuesPerThread);
  }
  run(kernel, call);
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxnorm: out of memory");
} catch (const std::exception& error) {
  return ffi::Error::InvalidArgument(std::string("jaxnorm: ") + error.what());
}

}  // namespace
}  // namespace jaxnorm

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxnorm_handler, jaxnorm::dispatch,
    xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

extern "C" int jaxnorm_contract_version() { return jaxnorm::kContractVersion; }

// How many of the builds baseline, avx2 and avx512 this processor can run. Ask it of the first.
extern "C" int jaxnorm_supported_builds() {
#ifdef __x86_64__
  unsigned a, b, c, d;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return 1 + avx2 + (avx2 && avx512);
#else
  return 1;
#endif
}

#pragma GCC visibility pop
