// A stand-in for the CUDA driver, which lets Triton's real launcher run where there is no GPU.
// It runs no kernel, and keeps the last launches. Every call returns 0, for success.
#include <cstdint>
#include <cstring>

extern "C" {

struct Launch {
  const char* kernel;  // its name, at an address of its own for each compiled version
  unsigned x, y;
};

constexpr int kKept = 256;
Launch launches[kKept];
int64_t launch_count;

int cuLaunchKernelEx(const unsigned* grid, const char* function, void**, void**) {
  launches[launch_count++ % kKept] = {function, grid[0], grid[1]};
  return 0;
}

int cuModuleGetFunction(const char** function, void*, const char* name) {
  return !(*function = strdup(name));
}

int cuModuleLoadData(void** module, const void*) { return !(*module = launches); }
int cuCtxGetCurrent(void** context) { return !(*context = launches); }
int cuPointerGetAttribute(uint64_t* out, int, uint64_t pointer) { return !(*out = pointer); }
int cuDeviceGetAttribute(int* out, int, int) { return !(*out = 227 << 10); }  // shared memory
int cuFuncGetAttribute(int* out, int, void*) { return !(*out = 1024); }       // threads
int cuDriverGetVersion(int* out) { return !(*out = 13000); }

#define IGNORED(name) \
  int name() { return 0; }
IGNORED(cuCtxGetDevice)
IGNORED(cuCtxGetLimit)
IGNORED(cuCtxSetCurrent)
IGNORED(cuCtxSetLimit)
IGNORED(cuDeviceGet)
IGNORED(cuDevicePrimaryCtxRetain)
IGNORED(cuFuncSetAttribute)
IGNORED(cuFuncSetCacheConfig)
IGNORED(cuGetErrorString)
IGNORED(cuModuleUnload)
IGNORED(cuStreamIsCapturing)
}
