// Prints one core's float32 peak in GFLOP/s: multiply-adds on registers, and nothing else.
#include <algorithm>
#include <chrono>
#include <cstdio>

typedef float Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));

int main(int argc, char**) {
  constexpr int kChains = 12, kSteps = 2'000'000;
  const Vector half = Vector{} + 0.5f * argc;  // unknown to the compiler
  Vector sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = half * float(i);
  double best = 1e9;
  for (int round = 0; round < 30; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
      for (Vector& sum : sums) sum = sum * half + half;
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::min(best, seconds.count());
  }
  std::printf("%f\n", 2e-9 * kSteps * kChains * (sizeof(Vector) / sizeof(float)) / best);
  return std::any_of(sums, sums + kChains, [](const Vector& sum) { return sum[0] < 0; });
}
