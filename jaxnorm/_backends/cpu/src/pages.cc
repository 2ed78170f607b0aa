#include "pages.h"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <string_view>
#endif

namespace jaxnorm {

#if defined(__linux__) && defined(MADV_POPULATE_WRITE)

constexpr Index kFewestBytes = 1 << 20;  // below this, asking costs more than it saves
constexpr Index kHugePage = 2 << 20;
constexpr Index kBytesPerTask = 1 << 19;

// These are hints. A system that refuses one still faults the pages in as they are written.
void claim_pages(void* start, Index bytes, const Threads& threads) {
  static const char* const setting = std::getenv("JAXNORM_CLAIM_PAGES");
  static const Index page = sysconf(_SC_PAGESIZE);
  if (bytes < kFewestBytes || (setting && std::string_view(setting) == "0")) return;
  const auto address = [](Index at) { return reinterpret_cast<void*>(at); };
  const Index begin = round_up(reinterpret_cast<Index>(start), page);
  const Index end = (reinterpret_cast<Index>(start) + bytes) / page * page;
  unsigned char is_backed = 1;
  mincore(address((begin + end) / 2 / page * page), page, &is_backed);
  if (is_backed & 1) return;

  const Index huge_begin = round_up(begin, kHugePage), huge_end = end / kHugePage * kHugePage;
  if (huge_begin < huge_end) madvise(address(huge_begin), huge_end - huge_begin, MADV_HUGEPAGE);
  const Index first = begin / kBytesPerTask;
  threads.run(ceil_div(end, kBytesPerTask) - first, [&](Index task, Index) {
    const Index low = std::max(begin, (first + task) * kBytesPerTask);
    const Index high = std::min(end, (first + task + 1) * kBytesPerTask);
    madvise(address(low), high - low, MADV_POPULATE_WRITE);
  });
}

#else

void claim_pages(void*, Index, const Threads&) {}

#endif

}  // namespace jaxnorm
