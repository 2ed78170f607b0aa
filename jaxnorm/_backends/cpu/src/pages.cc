// By default glibc maps XLA's large buffers afresh in every step. The fault on each page's first
// write then costs several times what a kernel's arithmetic does.
#include "call.h"

#ifdef __linux__
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>
#endif

namespace jaxnorm {

#ifdef __linux__

constexpr Index kFewestBytes = 1 << 20;  // below this, asking costs more than it saves
constexpr Index kHugePage = 2 << 20;
constexpr Index kBytesPerTask = 1 << 19;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack

// Whether a write to this byte meets no page fault. `mincore` would tell too, but systemd's filter
// for services kills a process that calls it.
static bool is_backed(volatile char* byte) {
  rusage before{}, after{};
  getrusage(RUSAGE_THREAD, &before);
  *byte = *byte;
  getrusage(RUSAGE_THREAD, &after);
  return after.ru_minflt == before.ru_minflt;
}

// These are hints. A system that refuses one still faults the pages in as they are written.
void claim_pages(void* start, Index bytes, const Threads& threads) {
  static const char* const setting = std::getenv("JAXNORM_CLAIM_PAGES");
  static const Index page = sysconf(_SC_PAGESIZE);
  if (bytes < kFewestBytes || (setting && std::string_view(setting) == "0")) return;
  const auto address = [](Index at) { return reinterpret_cast<void*>(at); };
  const Index begin = round_up(reinterpret_cast<Index>(start), page);
  const Index end = (reinterpret_cast<Index>(start) + bytes) / page * page;
  // The last page seldom lies in a huge one, which the small page from this fault would prevent.
  if (is_backed(static_cast<char*>(address(end - 1)))) return;

  const Index huge_begin = round_up(begin, kHugePage), huge_end = end / kHugePage * kHugePage;
  if (huge_begin < huge_end) madvise(address(huge_begin), huge_end - huge_begin, MADV_HUGEPAGE);
  const Index first = begin / kBytesPerTask;
  threads.run(ceil_div(end, kBytesPerTask) - first, [&](Index task, Index) {
    const Index low = std::max(begin, (first + task) * kBytesPerTask);
    const Index high = std::min(end, (first + task + 1) * kBytesPerTask);
    madvise(address(low), high - low, kPopulateWrite);
  });
}

#else

void claim_pages(void*, Index, const Threads&) {}

#endif

}  // namespace jaxnorm
