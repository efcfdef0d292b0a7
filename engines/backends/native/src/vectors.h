/* The few operations that differ between 256 and 512 bits, and the arithmetic that is built on them. */
#pragma once

#include <immintrin.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#ifdef __AVX512F__
enum { LANES = 16 };
#define WIDE(name) _mm512_##name
typedef __m512i Bits;
#else
enum { LANES = 8 };
#define WIDE(name) _mm256_##name
typedef __m256i Bits;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
INLINE size_t parts_of(size_t count, size_t part) { return (count + part - 1) / part; }
INLINE size_t rounded_up(size_t count, size_t multiple) { return parts_of(count, multiple) * multiple; }

INLINE Floats all(float x) { return WIDE(set1_ps)(x); }
INLINE Floats as_floats(Ints x) { return WIDE(cvtepi32_ps)((Bits)x); }
INLINE Ints nearest(Floats x) { return (Ints)WIDE(cvtps_epi32)(x); }
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)WIDE(max_epi32)((Bits)a, (Bits)b); }
/* A NaN in `x` stays one. */
INLINE Floats at_least(Floats x, Floats bound) { return WIDE(max_ps)(bound, x); }
INLINE Floats at_most(Floats x, Floats bound) { return WIDE(min_ps)(bound, x); }
/* The larger size. Compared by their bits, an infinity is above all numbers and a NaN above that. */
INLINE Floats wider(Floats peak, Floats x) { return (Floats)larger_ints((Ints)peak, (Ints)x & 0x7fffffff); }

/* All bits are set in the first `count` lanes. */
INLINE Ints first_lanes(size_t count) {
    static const int32_t numbers[]
        __attribute__((aligned(64))) = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const Ints *)numbers < (int32_t)smaller(count, LANES);
}

/* Both touch at most `count` values, and other lanes load as zeros. */
INLINE Floats load(const float *from, size_t count) {
    if (__builtin_expect(count >= LANES, 1)) return WIDE(loadu_ps)(from);
    Floats x = {0};
    memcpy(&x, from, count * sizeof(float));
    return x;
}

INLINE void store(float *to, Floats x, size_t count) {
    if (__builtin_expect(count >= LANES, 1)) return WIDE(storeu_ps)(to, x);
    Floats copy = x; /* So that `x` itself may stay in a register. */
    memcpy(to, &copy, count * sizeof(float));
}

INLINE Ints load_bytes(const int8_t *from, size_t count) {
    __m128i bytes = {0};
    if (count >= LANES) memcpy(&bytes, from, LANES);
    else memcpy(&bytes, from, count);
    return (Ints)WIDE(cvtepi8_epi32)(bytes);
}

/* Lane i takes the value of lane i ^ distance. */
INLINE Floats swapped(Floats x, int distance) {
    if (distance == 1) return WIDE(permute_ps)(x, 0xb1);
    if (distance == 2) return WIDE(permute_ps)(x, 0x4e);
#ifdef __AVX512F__
    return distance == 4 ? _mm512_shuffle_f32x4(x, x, 0xb1) : _mm512_shuffle_f32x4(x, x, 0x4e);
#else
    return _mm256_permute2f128_ps(x, x, 1);
#endif
}

INLINE float sum_of(Floats x) {
    UNROLLED
    for (int distance = LANES / 2; distance; distance /= 2) x += swapped(x, distance);
    return x[0];
}

INLINE Ints highest_of(Ints x) {
    UNROLLED
    for (int distance = LANES / 2; distance; distance /= 2) x = larger_ints(x, (Ints)swapped((Floats)x, distance));
    return x;
}

/* Of the results of `wider`. */
INLINE float peak_of(Floats x) { return ((Floats)highest_of((Ints)x))[0]; }

/* 2 to a power within ±126, with a relative error of 4e-6. */
INLINE Floats two_to(Floats power) {
    const float rounder = 0x1.8p23f; /* Leaves the nearest integer in the low bits. */
    Floats whole = power + rounder, f = power - (whole - rounder);
    Floats mantissa = (((0.00959442319f * f + 0.055896409f) * f + 0.240237507f) * f + 0.693124978f) * f + 1;
    return (Floats)((Words)mantissa + ((Words)whole << 23));
}

#define LOG2_E 1.44269504f
/* A weight of 2^-40 counts for nothing, and its square is still no subnormal number, which would be slow. */
#define LOWEST_POWER -40.f
