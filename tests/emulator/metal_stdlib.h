// The part of Metal's standard library and of MLX's preamble that kernels may use.
//
// It is read in two ways. The emulator compiles it as C++ and runs it. The dialect check parses it as C++ for
// OpenCL, which has address spaces. Functions are overloads for exact types, as Apple's are, so that a call
// such as min(int, uint) is as ambiguous here as on a Mac.

#define METAL_FUNC inline __attribute__((always_inline))
#define MLX_MTL_PRAGMA_UNROLL
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define INT_MAX __INT_MAX__
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xffffffffu

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;

#define VECTOR(T, N) typedef T T##N __attribute__((ext_vector_type(N)));
#define VECTORS(T)                                                                         \
  VECTOR(T, 2) VECTOR(T, 3) VECTOR(T, 4)                                                   \
  METAL_FUNC T##2 vector_##T##2(T x) { return T##2{x, x}; }                                \
  METAL_FUNC T##2 vector_##T##2(T x, T y) { return T##2{x, y}; }                           \
  METAL_FUNC T##3 vector_##T##3(T x, T y, T z) { return T##3{x, y, z}; }                   \
  METAL_FUNC T##4 vector_##T##4(T x) { return T##4{x, x, x, x}; }                          \
  METAL_FUNC T##4 vector_##T##4(T x, T y, T z, T w) { return T##4{x, y, z, w}; }
VECTORS(float) VECTORS(int) VECTORS(uint)
#define float2(...) vector_float2(__VA_ARGS__)
#define float4(...) vector_float4(__VA_ARGS__)
#define int2(...) vector_int2(__VA_ARGS__)
#define int4(...) vector_int4(__VA_ARGS__)
#define uint2(...) vector_uint2(__VA_ARGS__)
#define uint3(...) vector_uint3(__VA_ARGS__)

template <typename To, typename From>
METAL_FUNC To as_type(From x) {
  static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
  return __builtin_bit_cast(To, x);
}

#ifdef __OPENCL_CPP_VERSION__

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION __cl_clang_non_portable_kernel_param_types : enable
#define device __global
#define constant __constant
#define threadgroup __local
#define thread __private
// Words that OpenCL reserves and Metal does not.
#define local local_
#define global global_
#define generic generic_
#define pipe pipe_
// An enumeration converts as bfloat does: out of it silently, into it only by a cast.
enum bfloat : ushort {};

#else

#define device
#define constant const
#define threadgroup
#define thread

struct bfloat {
  ushort bits;
  bfloat() = default;
  METAL_FUNC explicit bfloat(float x) {
    uint wide = as_type<uint>(x);
    bits = x != x ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  METAL_FUNC operator float() const { return as_type<float>(uint(bits) << 16); }
};

struct half {
  __fp16 value;
  half() = default;
  METAL_FUNC half(float x) : value(x) {}
  METAL_FUNC operator float() const { return value; }
};

#endif

typedef bfloat bfloat16_t;
typedef half float16_t;

// Arithmetic on two bfloats rounds to bfloat. The template keeps mixed operands on the built-in float path.
#define BFLOAT_OPERATOR(op)                                                                   \
  template <typename T, int = 1 / __is_same(T, bfloat)>                                       \
  METAL_FUNC T operator op(T a, T b) { return static_cast<T>(float(a) op float(b)); }
BFLOAT_OPERATOR(+) BFLOAT_OPERATOR(-) BFLOAT_OPERATOR(*) BFLOAT_OPERATOR(/)

#include "runtime.h"

namespace metal {

#define UNARY(name, value) METAL_FUNC float name(float x) { return value; }
#define FLOAT_MATH                                                                            \
  UNARY(exp, __builtin_expf(x)) UNARY(exp2, __builtin_exp2f(x))                               \
  UNARY(log, __builtin_logf(x)) UNARY(log2, __builtin_log2f(x))                               \
  UNARY(sqrt, __builtin_sqrtf(x)) UNARY(rsqrt, 1.0f / __builtin_sqrtf(x))                     \
  METAL_FUNC float pow(float x, float y) { return __builtin_powf(x, y); }                     \
  METAL_FUNC float divide(float x, float y) { return x / y; }
#define UNSAFE_TANH \
  float tanh(float) __attribute__((unavailable("the fast tanh overflows to NaN: use precise::tanh")));

FLOAT_MATH UNSAFE_TANH
namespace fast { FLOAT_MATH UNSAFE_TANH }
namespace precise { FLOAT_MATH UNARY(tanh, __builtin_tanhf(x)) }

UNARY(abs, __builtin_fabsf(x)) UNARY(fabs, __builtin_fabsf(x))
UNARY(floor, __builtin_floorf(x)) UNARY(ceil, __builtin_ceilf(x))
METAL_FUNC int abs(int x) { return x < 0 ? -x : x; }
METAL_FUNC bool isnan(float x) { return __builtin_isnan(x); }
METAL_FUNC bool isinf(float x) { return __builtin_isinf(x); }
METAL_FUNC bool isfinite(float x) { return __builtin_isfinite(x); }
METAL_FUNC float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
METAL_FUNC float fmin(float a, float b) { return __builtin_fminf(a, b); }
METAL_FUNC float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
METAL_FUNC float dot(float2 a, float2 b) { return a.x * b.x + a.y * b.y; }
METAL_FUNC float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
METAL_FUNC uint popcount(uint x) { return __builtin_popcount(x); }
METAL_FUNC uint clz(uint x) { return x ? __builtin_clz(x) : 32; }
METAL_FUNC uint ctz(uint x) { return x ? __builtin_ctz(x) : 32; }

// Of a number and a NaN, min and max return the number.
#define ORDERED(T)                                                                            \
  METAL_FUNC T min(T a, T b) { return b < a || a != a ? b : a; }                              \
  METAL_FUNC T max(T a, T b) { return b > a || a != a ? b : a; }                              \
  METAL_FUNC T clamp(T x, T low, T high) { return min(max(x, low), high); }                   \
  METAL_FUNC T select(T no, T yes, bool condition) { return condition ? yes : no; }
ORDERED(float) ORDERED(int) ORDERED(uint) ORDERED(ushort) ORDERED(long) ORDERED(ulong)

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };
METAL_FUNC mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

// Threads must meet at the same call, not just the same line. An optimiser may copy or merge calls, so only
// an unoptimised build is held to that.
#define LINE int line = __builtin_LINE()
#ifdef __OPTIMIZE__
#define WAIT(op, bits, argument) emulator_wait(emulator::op, bits, argument, line, false)
#else
#define WAIT(op, bits, argument) emulator_wait(emulator::op, bits, argument, line, true)
#endif

METAL_FUNC void threadgroup_barrier(mem_flags flags, LINE) { WAIT(GroupBarrier, 0, uint(flags)); }
METAL_FUNC void simdgroup_barrier(mem_flags flags, LINE) { WAIT(SimdBarrier, 0, uint(flags)); }

#define MOVE(name, op, T, Wide)                                                               \
  METAL_FUNC T name(T x, ushort lane, LINE) { return T(as_type<Wide>(WAIT(op, as_type<uint>(Wide(x)), lane))); }
#define MOVES(T, Wide)                                                                        \
  MOVE(simd_shuffle, Shuffle, T, Wide) MOVE(simd_shuffle_xor, ShuffleXor, T, Wide)            \
  MOVE(simd_shuffle_up, ShuffleUp, T, Wide) MOVE(simd_shuffle_down, ShuffleDown, T, Wide)     \
  MOVE(simd_broadcast, Broadcast, T, Wide)
MOVES(float, float) MOVES(int, int) MOVES(uint, uint) MOVES(ushort, uint)

#define FOLD(name, op, T, kind) \
  METAL_FUNC T name(T x, LINE) { return as_type<T>(WAIT(op, as_type<uint>(x), emulator::kind)); }
#define FOLDS(T, kind)                                                                        \
  FOLD(simd_sum, Sum, T, kind) FOLD(simd_max, Max, T, kind) FOLD(simd_min, Min, T, kind)      \
  FOLD(simd_prefix_inclusive_sum, InclusiveSum, T, kind)                                      \
  FOLD(simd_prefix_exclusive_sum, ExclusiveSum, T, kind)
FOLDS(float, Float) FOLDS(int, Signed) FOLDS(uint, Unsigned)

METAL_FUNC bool simd_any(bool x, LINE) { return WAIT(Max, x, emulator::Unsigned); }
METAL_FUNC bool simd_all(bool x, LINE) { return WAIT(Min, x, emulator::Unsigned); }

}  // namespace metal

using namespace metal;

// A kernel may use these names.
#undef VECTOR
#undef VECTORS
#undef UNARY
#undef LINE
#undef WAIT
#undef MOVE
#undef MOVES
#undef FOLD
#undef FOLDS
#undef ORDERED
