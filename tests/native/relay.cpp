// Runs the CPU kernels in a process of their own, so that a build for another machine can be
// tested under an emulator. relay.py is the other end.
//
// Request, in 64-bit words: the kernel's place in `Kernels`, the thread count, the job's size and
// words, a number of buffers, and for each its size in bytes and its contents. Then the pointers:
// their number, and for each its field, buffer and offset. Reply: the buffers' contents.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "cpu/api.h"

using namespace gsl::cpu;

static void read_bytes(void* to, size_t size) {
  if (std::fread(to, 1, size, stdin) != size) std::exit(0);
}

static int64_t read_word() {
  int64_t word;
  read_bytes(&word, 8);
  return word;
}

int main() {
  for (const Kernels* kernels = supported_kernels().back();;) {
    void (*kernel)(const void*, const Runtime&);  // a reference is passed as a pointer
    std::memcpy(&kernel, reinterpret_cast<const char*>(kernels) + 8 * (1 + read_word()), 8);
    const Runtime runtime{int(read_word()), nullptr};
    std::vector<int64_t> job(read_word());
    read_bytes(job.data(), 8 * job.size());
    std::vector<std::vector<char>> buffers(read_word());
    for (auto& buffer : buffers) {
      buffer.resize(read_word());
      read_bytes(buffer.data(), buffer.size());
    }
    for (int64_t pointers = read_word(); pointers; --pointers) {
      const int64_t field = read_word(), buffer = read_word(), offset = read_word();
      job[field] = reinterpret_cast<int64_t>(buffers[buffer].data() + offset);
    }
    kernel(job.data(), runtime);
    for (const auto& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
    std::fflush(stdout);
  }
}
