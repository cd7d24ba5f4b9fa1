// Metal's built-ins in CUDA. A simdgroup and a warp are both 32 lanes, and the kernels bring every lane to each
// collective. Address spaces are translated in mlx_triple/ops/launch.py.

#define METAL_FUNC __device__ __forceinline__
#define MLX_MTL_PRAGMA_UNROLL _Pragma("unroll")
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
#ifndef NAN
#define NAN __int_as_float(0x7fc00000)
#endif
#ifndef FLT_MAX
#define FLT_MAX 3.402823466e+38f
#endif

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef __nv_bfloat16 bfloat16_t;
typedef __half float16_t;

#define thread_position_in_threadgroup threadIdx
#define threadgroup_position_in_grid blockIdx
#define threads_per_threadgroup blockDim
#define threadgroups_per_grid gridDim
#define threads_per_grid make_uint3(gridDim.x * blockDim.x, gridDim.y * blockDim.y, gridDim.z * blockDim.z)
#define thread_position_in_grid                                                        \
  make_uint3(blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y, \
             blockIdx.z * blockDim.z + threadIdx.z)
#define thread_index_in_threadgroup ((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x)
#define thread_index_in_simdgroup (thread_index_in_threadgroup % 32u)
#define simdgroup_index_in_threadgroup (thread_index_in_threadgroup / 32u)
#define simdgroups_per_threadgroup ((blockDim.x * blockDim.y * blockDim.z + 31u) / 32u)
#define threads_per_simdgroup 32u

// CUDA's float4 has neither constructors nor arithmetic.
METAL_FUNC float4 make_float4(float x) { return make_float4(x, x, x, x); }
#define float4(...) make_float4(__VA_ARGS__)
#define FLOAT4_OPERATOR(op)                                                                                  \
  METAL_FUNC float4 operator op(float4 a, float4 b) { return {a.x op b.x, a.y op b.y, a.z op b.z, a.w op b.w}; } \
  METAL_FUNC float4 operator op(float4 a, float b) { return a op float4(b); }                                \
  METAL_FUNC float4 operator op(float a, float4 b) { return float4(a) op b; }                                \
  template <typename Other>                                                                                  \
  METAL_FUNC float4& operator op##=(float4& a, Other b) { return a = a op b; }
FLOAT4_OPERATOR(+) FLOAT4_OPERATOR(-) FLOAT4_OPERATOR(*) FLOAT4_OPERATOR(/)
METAL_FUNC float4 operator-(float4 a) { return {-a.x, -a.y, -a.z, -a.w}; }

template <typename To, typename From>
METAL_FUNC To as_type(From x) {
  To result;
  memcpy(&result, &x, sizeof(To));
  return result;
}

namespace metal {

using ::abs, ::ceil, ::exp, ::exp2, ::fabs, ::floor, ::fma, ::fmax, ::fmin, ::isfinite, ::isinf, ::isnan;
using ::log, ::log2, ::max, ::min, ::pow, ::rsqrt, ::sqrt;
namespace precise { using ::exp, ::exp2, ::log, ::log2, ::pow, ::rsqrt, ::sqrt, ::tanh; }
namespace fast = precise;

METAL_FUNC float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
template <typename T> METAL_FUNC T clamp(T x, T low, T high) { return min(max(x, low), high); }
template <typename T> METAL_FUNC T select(T no, T yes, bool condition) { return condition ? yes : no; }

// CUDA's barriers order every kind of memory.
namespace mem_flags { enum { mem_none, mem_device, mem_threadgroup }; }
METAL_FUNC void threadgroup_barrier(int) { __syncthreads(); }
METAL_FUNC void simdgroup_barrier(int) { __syncwarp(); }

template <typename T> METAL_FUNC T simd_shuffle(T x, ushort lane) { return __shfl_sync(~0u, x, lane); }
template <typename T> METAL_FUNC T simd_broadcast(T x, ushort lane) { return __shfl_sync(~0u, x, lane); }
template <typename T> METAL_FUNC T simd_shuffle_xor(T x, ushort mask) { return __shfl_xor_sync(~0u, x, mask); }
template <typename T> METAL_FUNC T simd_shuffle_up(T x, ushort by) { return __shfl_up_sync(~0u, x, by); }
template <typename T> METAL_FUNC T simd_shuffle_down(T x, ushort by) { return __shfl_down_sync(~0u, x, by); }
METAL_FUNC bool simd_any(bool x) { return __any_sync(~0u, x); }
METAL_FUNC bool simd_all(bool x) { return __all_sync(~0u, x); }

#define SIMD_REDUCTION(name, combined)                \
  template <typename T>                               \
  METAL_FUNC T name(T x) {                            \
    _Pragma("unroll")                                 \
    for (ushort mask = 16; mask > 0; mask /= 2) {     \
      const T other = simd_shuffle_xor(x, mask);      \
      x = combined;                                   \
    }                                                 \
    return x;                                         \
  }
SIMD_REDUCTION(simd_sum, x + other)
SIMD_REDUCTION(simd_max, max(x, other))
SIMD_REDUCTION(simd_min, min(x, other))

template <typename T>
METAL_FUNC T simd_prefix_inclusive_sum(T x) {
#pragma unroll
  for (ushort by = 1; by < 32; by *= 2) {
    const T earlier = simd_shuffle_up(x, by);
    if (thread_index_in_simdgroup >= by) x += earlier;
  }
  return x;
}

template <typename T>
METAL_FUNC T simd_prefix_exclusive_sum(T x) {
  const T earlier = simd_shuffle_up(simd_prefix_inclusive_sum(x), 1);
  return thread_index_in_simdgroup == 0 ? T(0) : earlier;
}

}  // namespace metal

using namespace metal;
