// Prints the machine's limits as JSON: one core's rate of multiply-adds on registers, in GFLOP/s,
// and the rate at which all cores together read memory, in GB/s.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

typedef float Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
constexpr int kLanes = sizeof(Vector) / sizeof(float), kChains = 12, kSteps = 2'000'000;

volatile float sink = 0.5f;  // unknown to the compiler, and so are its uses

template <class Work>
double best_seconds(int rounds, Work work) {
  double best = 1e9;
  while (rounds--) {
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::min(best, seconds.count());
  }
  return best;
}

// `steps()` adds `products` products to each lane of kChains sums, kSteps times.
template <class Steps>
double gigaflops(int products, Steps steps) {
  return 2e-9 * products * kLanes * kChains * kSteps / best_seconds(20, steps);
}

void float_steps() {
  const Vector x = Vector{} + sink;
  Vector sums[kChains];
  for (int c = 0; c < kChains; ++c) sums[c] = x * float(c);
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (Vector& sum : sums) sum = sum * x + x;
  }
  for (const Vector& sum : sums) sink = 0.5f + (sum[0] < 0);
}

// In assembly, as the compiler would hoist the products or spill the sums. Nothing else is in
// the vector registers of a function that is not inlined.
#define INTEGER_GIGAFLOPS(products, multiply, add)                                          \
  gigaflops(products, []() __attribute__((noipa)) {                                         \
    for (int step = 0; step < kSteps; ++step) {                                             \
      asm volatile(".irp sum, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11\n" multiply              \
                   " %ymm12, %ymm13, %ymm14\n" add " %ymm14, %ymm\\sum, %ymm\\sum\n.endr"); \
    }                                                                                       \
  })

double read_rate(long megabytes) {
  std::vector<Vector> data((megabytes << 20) / sizeof(Vector));
  for (size_t i = 0; i < data.size(); ++i) data[i] += float(i);  // no two pages are the same
  return 1e-9 * (megabytes << 20) / best_seconds(2000 / megabytes, [&] {
#pragma omp parallel
           {
             Vector sum{};
#pragma omp for
             for (size_t i = 0; i < data.size(); i += 4) {
               sum += (data[i] + data[i + 1]) + (data[i + 2] + data[i + 3]);
             }
             for (int lane = 0; lane < kLanes; ++lane) {
               if (sum[lane] < 0) sink = 0;
             }
           }
         });
}

int main() {
  std::printf("{\"float32\": %f", gigaflops(1, float_steps));
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2 has no integer multiply-add: a product and its sum are two instructions.
  std::printf(", \"int16\": %f", INTEGER_GIGAFLOPS(2, "vpmaddwd", "vpaddd"));
  std::printf(", \"int8\": %f", INTEGER_GIGAFLOPS(4, "vpmaddubsw", "vpaddw"));
#endif
  std::printf(", \"reads\": {\"8\": %f, \"40\": %f, \"256\": %f}}\n", read_rate(8), read_rate(40),
              read_rate(256));
}
