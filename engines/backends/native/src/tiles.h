/* The integer product of a few rows with a panel of columns, which both the linear layer and attention are made of.
 *
 * The inputs come in blocks of BLOCK. A group of rows has a RowsBlock of unsigned bytes for each. A panel has a
 * PanelBlock of signed bytes, in whose vectors each 32-bit lane holds four neighbouring inputs of one column.
 *
 * Without VNNI, the products of a block are added in 16 bits, and only then widened. That halves the multiplications.
 * Each column has two such sums: of inputs 4i and 4i + 1, and of 4i + 2 and 4i + 3. Neither can overflow:
 *  - The instruction that multiplies a pair saturates, so `find_limits` refuses a pair of weights beyond ±128.
 *  - The additions wrap, so a row's zero level cancels, and only the true sum must fit.
 *  - That sum is at most the norm of its 16 levels times that of its 16 weights (Cauchy and Schwarz).
 *    Each block of a row is rounded coarsely enough for this to be at most 32767, with every column.
 */
#pragma once

#include <float.h>
#include <math.h>
#include <stdbool.h>

#include "vectors.h"

#if defined __AVX512VNNI__ || defined __AVXVNNI__
#define SUMS_IN_16_BITS 0
#else
#define SUMS_IN_16_BITS 1
#endif

/* Two vectors for each row take three quarters of the registers. */
enum { ROWS = 3 * LANES / 4, COLUMNS = 2 * LANES, BLOCK = 32, STEPS = BLOCK / 4, VECTORS = BLOCK / LANES };
enum { SIGNED_ZERO = 128, SIGNED_TOP = 127 };
#define TINY 1e-20f

typedef Ints Pair[2];
typedef Floats Results[2];
typedef Pair PanelBlock[STEPS];
typedef struct {
    _Alignas(32) uint8_t levels[ROWS][BLOCK];
#if SUMS_IN_16_BITS
    float steps[ROWS]; /* As a share of the row's. A block that must be coarse then costs the others nothing. */
#endif
} RowsBlock;

/* Four inputs of each column, from four vectors of levels. */
INLINE Ints interleaved(Ints a, Ints b, Ints c, Ints d) {
    return (Ints)(((Words)a & 255) | ((Words)b & 255) << 8 | ((Words)c & 255) << 16 | (Words)d << 24);
}

/* In assembly, since a compiler reorders such additions until they no longer fit the registers. */
INLINE Ints add_products(Ints sums, Ints levels, Ints weights) {
#if SUMS_IN_16_BITS
    Ints products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(levels), "x"(weights));
#elif defined __AVX512VNNI__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(weights));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(levels), "x"(weights));
#endif
    return sums;
}

/* What a panel's sums start from: one pair for each block in 16 bits, and else one in all. */
INLINE size_t starts_for(size_t blocks) { return SUMS_IN_16_BITS ? blocks : 1; }

/* The starts that take the effect of SIGNED_ZERO off again. */
INLINE void find_starts(const PanelBlock *panel, size_t blocks, Pair *starts) {
    const Ints zero_level = (Ints)WIDE(set1_epi8)((char)SIGNED_ZERO);
    Pair total = {0};
    for (size_t block = 0; block < blocks; block++) {
        UNROLLED
        for (int half = 0; half < 2; half++) {
            Ints sums = {0};
            UNROLLED
            for (int step = 0; step < STEPS; step++) sums = add_products(sums, zero_level, panel[block][step][half]);
            if (SUMS_IN_16_BITS) starts[block][half] = (Ints)WIDE(sub_epi16)((Bits){0}, (Bits)sums);
            else total[half] -= sums;
        }
    }
    if (!SUMS_IN_16_BITS) memcpy(starts, total, sizeof total);
}

/* For each block, one over the square of the largest norm that a row's values may have before they are rounded. A
 * lane has the limit of the sum that its input goes into. `limits` start as zeros, and each panel tightens them. */
INLINE bool find_limits(const PanelBlock *panel, size_t blocks, Floats *limits) {
#if SUMS_IN_16_BITS
    __m256i widest_pair = {0};
    for (size_t block = 0; block < blocks; block++) {
        Ints first = {0}, second = {0};
        for (int half = 0; half < 2; half++) {
            Words first_squares = {0}, second_squares = {0};
            for (int step = 0; step < STEPS; step++) {
                __m256i weights = (Bits)panel[block][step][half],
                        pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), weights);
                widest_pair = _mm256_max_epi16(widest_pair, _mm256_abs_epi16(pairs));
                __m256i even = _mm256_srai_epi16(_mm256_slli_epi16(weights, 8), 8), odd = _mm256_srai_epi16(weights, 8);
                Words squares = (Words)_mm256_add_epi16(_mm256_mullo_epi16(even, even), _mm256_mullo_epi16(odd, odd));
                first_squares += squares & 0xffff, second_squares += squares >> 16;
            }
            first = larger_ints(first, (Ints)first_squares), second = larger_ints(second, (Ints)second_squares);
        }
        Floats squares = _mm256_blend_ps(as_floats(highest_of(first)), as_floats(highest_of(second)), 0xcc);
        /* Rounding moves each of 16 values by up to a half, so their norm by 2. The 0.1% is for float32's own error. */
        Floats norm = 0.999f * INT16_MAX / _mm256_sqrt_ps(at_least(squares, all(1))) - 2;
        limits[block] = at_least(limits[block], 1 / (norm * norm));
    }
    return !_mm256_movemask_epi8(_mm256_cmpgt_epi16(widest_pair, _mm256_set1_epi16(128)));
#else
    (void)panel, (void)blocks, (void)limits;
    return true;
#endif
}

/* The square of the finest step at which a block's values × `factor` cannot overflow a sum, as the largest lane. */
INLINE Floats safe_step_squared(const Floats *values, float factor, Floats limits) {
    Floats squares = {0};
    UNROLLED
    for (int i = 0; i < VECTORS; i++) squares += (values[i] * factor) * (values[i] * factor);
    squares += swapped(squares, 1);
    return (squares + swapped(squares, 4)) * limits;
}

INLINE void round_block(const Floats *values, float factor, float zero_level, uint8_t *to) {
    Bits levels[VECTORS];
    UNROLLED
    for (int i = 0; i < VECTORS; i++) levels[i] = (Bits)nearest(values[i] * factor + zero_level);
    /* Packing works within 128 bits, and the permutation restores the order. */
#ifdef __AVX512F__
    __m512i halves = _mm512_packs_epi32(levels[0], levels[1]), bytes = _mm512_packus_epi16(halves, halves);
    __m512i order = _mm512_castsi256_si512(_mm256_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13));
    *(__m256i *)to = _mm512_castsi512_si256(_mm512_permutexvar_epi32(order, bytes));
#else
    __m256i bytes =
        _mm256_packus_epi16(_mm256_packs_epi32(levels[0], levels[1]), _mm256_packs_epi32(levels[2], levels[3]));
    *(__m256i *)to = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#endif
}

/* Rounds a row whose largest size is `peak`, and returns its step. That is NaN unless the whole row is finite. */
INLINE float round_signed_row(const Floats *row, size_t blocks, float peak, const Floats *limits, RowsBlock *group,
                              size_t place) {
    float factor = SIGNED_TOP / (peak > TINY ? peak : TINY);
    for (size_t block = 0; block < blocks; block++, row += VECTORS) {
        float step = 1;
#if SUMS_IN_16_BITS
        Floats top = all(peak / 256); /* No step need be finer, and none may be zero. */
        UNROLLED
        for (int i = 0; i < VECTORS; i++) top = wider(top, row[i]);
        top = wider(top, all(TINY)) * (factor / SIGNED_TOP);
        group[block].steps[place] = step =
            sqrtf(peak_of(wider(top * top, safe_step_squared(row, factor, limits[block]))));
#endif
        round_block(row, factor / step, SIGNED_ZERO, group[block].levels[place]);
    }
    (void)limits;
    return peak <= FLT_MAX ? 1 / factor : NAN;
}

/* The same for values from 0 to 1. All blocks have one step, which is quicker to find. */
INLINE float round_unsigned_row(const Floats *row, size_t blocks, const Floats *limits, RowsBlock *group,
                                size_t place) {
    Floats squared = all(1);
    for (size_t block = 0; block < blocks * SUMS_IN_16_BITS; block++)
        squared =
            wider(squared, safe_step_squared(row + block * VECTORS, 1, limits[block] * (float)(UINT8_MAX * UINT8_MAX)));
    float step = (SUMS_IN_16_BITS ? sqrtf(peak_of(squared)) : 1) / UINT8_MAX;
    for (size_t block = 0; block < blocks; block++) {
        round_block(row + block * VECTORS, 1 / step, 0, group[block].levels[place]);
#if SUMS_IN_16_BITS
        group[block].steps[place] = 1;
#endif
    }
    return step;
}

INLINE void multiply_rows(const int rows, const RowsBlock *group, const PanelBlock *panel, size_t blocks,
                          const Pair *starts, const char *coming, Results *restrict results) {
    Pair sums[ROWS];
    UNROLLED
    for (int i = 0; i < 2 * rows; i++) {
        if (SUMS_IN_16_BITS) results[i / 2][i % 2] = all(0);
        else sums[i / 2][i % 2] = starts[0][i % 2];
    }
    for (size_t block = 0; block < blocks; block++) {
        UNROLLED
        for (int line = 0; line < LANES / 4; line++, coming += 64) __builtin_prefetch(coming, 0, 2);
        UNROLLED
        for (int i = 0; i < 2 * rows * SUMS_IN_16_BITS; i++) sums[i / 2][i % 2] = starts[block][i % 2];
        UNROLLED
        for (int step = 0; step < STEPS; step++) {
            Ints left = panel[block][step][0], right = panel[block][step][1];
            UNROLLED
            for (int row = 0; row < rows; row++) {
                int32_t four;
                memcpy(&four, group[block].levels[row] + 4 * step, sizeof four);
                Ints levels = (Ints)WIDE(set1_epi32)(four);
                sums[row][0] = add_products(sums[row][0], levels, left);
                sums[row][1] = add_products(sums[row][1], levels, right);
            }
        }
#if SUMS_IN_16_BITS
        UNROLLED
        for (int i = 0; i < 2 * rows; i++) {
            Ints widened = (Ints)_mm256_madd_epi16((Bits)sums[i / 2][i % 2], _mm256_set1_epi16(1));
            results[i / 2][i % 2] += as_floats(widened) * group[block].steps[i / 2];
        }
        __asm__ volatile("" ::: "memory"); /* No register is left for the results. */
#endif
    }
    UNROLLED
    for (int i = 0; i < 2 * rows * !SUMS_IN_16_BITS; i++) results[i / 2][i % 2] = as_floats(sums[i / 2][i % 2]);
}

/* The results of rows beyond `rows` mean nothing. A quarter of a panel's size is fetched from `coming` meanwhile. */
static __attribute__((noinline)) void multiply_tile(size_t rows, const RowsBlock *group, const PanelBlock *panel,
                                                    size_t blocks, const Pair *starts, const void *coming,
                                                    Results results[ROWS]) {
    if (rows > 2 * ROWS / 3) multiply_rows(ROWS, group, panel, blocks, starts, coming, results);
    else if (rows > ROWS / 3) multiply_rows(2 * ROWS / 3, group, panel, blocks, starts, coming, results);
    else multiply_rows(ROWS / 3, group, panel, blocks, starts, coming, results);
}
