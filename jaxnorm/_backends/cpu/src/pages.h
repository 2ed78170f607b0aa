// Prepares the memory of large results.
//
// By default glibc maps XLA's large buffers afresh in every step. The fault on each page's first
// write then costs several times what a kernel's arithmetic does.
#pragma once

#include "threads.h"

namespace jaxnorm {

// If the system has not yet backed this memory, which is about to be written whole, asks for all of
// it at once, in huge pages where they fit. It changes no byte, and does nothing but on Linux.
void claim_pages(void* start, Index bytes, const Threads& threads);

}  // namespace jaxnorm
