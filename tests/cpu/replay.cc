// Runs one kernel call without XLA, so that it can run under an emulator or ThreadSanitizer.
// tests/test_conformance.py describes the call in the arguments and sends the operands to standard
// input. The results go to standard output.
//
// It asks for six threads, and scheduling fails after four helpers.
#include <cstdio>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "call.h"

using namespace jaxnorm;

int main(int, char** argument) {
  const auto number = [&] { return std::stod(*++argument); };
  const Name wanted = *++argument;
  const auto is_wanted = [&](auto& named) { return named.first == wanted; };
  const Kernel kernel = std::find_if(std::begin(kKernels), std::end(kKernels), is_wanted)->second;
  Call call{};
  call.operation = *++argument;
  call.norm = {number(), number() != 0, Activation(int(number())), Policy(int(number())),
               EpsilonRule(int(number()))};
  call.window = {Index(number()), Index(number()), number(), number(), number()};
  call.values = 1;
  for (int axis = 0, rank = number(); axis < rank; ++axis) {
    call.values *= call.sizes[axis] = number();
  }

  std::vector<std::vector<char>> operands, results;
  while (const char* name = *++argument) {
    const auto dtype = Dtype(int(number()));
    const Index size = number();
    const bool is_result = number();
    const Index bytes = size * bytes_of(dtype);
    char* const data = (is_result ? results : operands).emplace_back(bytes).data();
    if (!is_result && !std::fread(data, bytes, 1, stdin)) return 1;
    call.add({name, data, dtype, size, is_result, false});
  }

  std::vector<std::thread> helpers;
  std::mutex lock;  // helpers schedule too
  call.threads = {6, [&](std::function<void()> task) {
                    const std::lock_guard guard(lock);
                    if (helpers.size() == 4) throw std::runtime_error("no more threads");
                    helpers.emplace_back(std::move(task));
                  }};
  run(kernel, call);
  for (const auto& result : results) std::fwrite(result.data(), result.size(), 1, stdout);
  for (std::thread& helper : helpers) helper.join();
}
