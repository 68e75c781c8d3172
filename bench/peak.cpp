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

// `step(sum, x)` adds `products` products to each lane of the sum.
template <class Step>
double gigaflops(int products, Step step) {
  return 2e-9 * products * kLanes * kChains * kSteps / best_seconds(20, [=] {
           const Vector x = Vector{} + sink;
           Vector sums[kChains];
           for (int i = 0; i < kChains; ++i) sums[i] = x * float(i);
           for (int i = 0; i < kSteps; ++i) {
#pragma GCC unroll 12
             for (Vector& sum : sums) sum = step(sum, x);
           }
#pragma GCC unroll 12
           for (const Vector& sum : sums) sink = 0.5f + (sum[0] == -1);
         });
}

double read_rate(long megabytes) {
  const std::vector<Vector> data((megabytes << 20) / sizeof(Vector));
  return 1e-9 * (megabytes << 20) / best_seconds(2000 / megabytes, [&] {
#pragma omp parallel
           {
             Vector sum{};
#pragma omp for
             for (size_t i = 0; i < data.size(); i += 4) {
               sum += (data[i] + data[i + 1]) + (data[i + 2] + data[i + 3]);
             }
             if (sum[0] != 0) sink = sum[1];
           }
         });
}

int main() {
  std::printf("{\"float32\": %f", gigaflops(1, [](Vector sum, Vector x) { return sum * x + x; }));
#if defined(__AVX2__) && !defined(__AVX512F__)
  // AVX2 has no integer multiply-add: a product and its sum are two instructions.
#define INTEGER_STEP(multiply, add)                                                                \
  [](Vector sum, Vector x) {                                                                       \
    Vector product;                                                                                \
    asm volatile(multiply " %2, %2, %1\n" add " %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(x)); \
    return sum;                                                                                    \
  }
  std::printf(", \"int16\": %f", gigaflops(2, INTEGER_STEP("vpmaddwd", "vpaddd")));
  std::printf(", \"int8\": %f", gigaflops(4, INTEGER_STEP("vpmaddubsw", "vpaddw")));
#endif
  std::printf(", \"reads\": {\"8\": %f, \"40\": %f, \"256\": %f}}\n", read_rate(8), read_rate(40),
              read_rate(256));
}
