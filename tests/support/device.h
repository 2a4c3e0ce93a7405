// What TVM's CUDA source needs to compile for the host. The number types are CUDA's own.
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#undef __shared__
#undef __launch_bounds__
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared")))

extern "C" {
extern uint3 threadIdx, blockIdx;
void __syncthreads();
uint64_t exchange(uint64_t bits, unsigned mask, int distance);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance, int) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = exchange(bits, mask, distance);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// As under fast math, where a negative base gives NaN.
#define powf(x, y) exp2f((y) * log2f(x))
#define __expf expf
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float max(float a, float b) { return fmaxf(a, b); }
inline float min(float a, float b) { return fminf(a, b); }
inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

#define VIA_FLOAT(name, function)                      \
  inline half name(half x) { return function(float(x)); } \
  inline nv_bfloat16 name(nv_bfloat16 x) { return function(float(x)); }
VIA_FLOAT(hexp, expf)
VIA_FLOAT(hsqrt, sqrtf)
VIA_FLOAT(hrsqrt, rsqrtf)

union Argument {
  int64_t integer;
  double real;
};

template <class T> T unpack(Argument argument) {
  if constexpr (std::is_floating_point_v<T>) return argument.real;
  else return (T)argument.integer;
}

template <class... T, size_t... i>
void call(void (*kernel)(T...), const Argument* arguments, std::index_sequence<i...>) {
  kernel(unpack<T>(arguments[i])...);
}

template <class... T> void call(void (*kernel)(T...), const Argument* arguments) {
  call(kernel, arguments, std::index_sequence_for<T...>());
}
