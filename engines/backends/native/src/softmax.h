/* The softmax of a group of rows, taken over one span of keys after another, so that no more scores are ever held. */
#pragma once

#include <float.h>

#include "vectors.h"

/* The scores of a span fit the first cache. */
enum { SPAN_KEYS = 256 };

/* A lane for each row. Scores are powers of two, and each span's weights are relative to its own highest. */
typedef struct {
    Floats highest, total;
    Floats kept, share; /* After a span: the factors for the result so far, and for the span's own. */
} Softmax;

INLINE Softmax new_softmax(void) { return (Softmax){.highest = all(-FLT_MAX)}; }

INLINE Floats weight_of(Floats power) { return two_to(at_least(power, all(LOWEST_POWER))); }

/* A masked key must count for nothing, however large its value is. */
INLINE Floats weight_or_zero(Floats power) { return (Floats)((Ints)weight_of(power) & (power > LOWEST_POWER)); }

/* The scores of a vector's other lanes weigh nothing. */
INLINE Floats only_first(Floats scores, size_t count) {
    Ints is_key = first_lanes(count);
    return (Floats)(((Ints)scores & is_key) | ((Ints)all(-INFINITY) & ~is_key));
}

INLINE float maximum_of(Floats x) {
    UNROLLED
    for (int distance = LANES / 2; distance; distance /= 2) x = at_least(x, swapped(x, distance));
    return x[0];
}

INLINE void add_span(Softmax *softmax, Floats highest, Floats total) {
    Floats overall = at_least(softmax->highest, highest);
    softmax->kept = weight_or_zero(softmax->highest - overall);
    softmax->share = weight_or_zero(highest - overall);
    softmax->highest = overall;
    /* `two_to` would make a number of a NaN, so the last term carries it. */
    softmax->total = softmax->total * softmax->kept + total * softmax->share + 0 * highest;
}
