/* Attention in float32, for what a bundle does not round: a decoder's masked and shared heads, and an image's windows.
 */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "kernels.h"
#include "softmax.h"

enum { ROWS = 3 * LANES / 4, COLUMNS = 2 * LANES, ROWS_IN_TASK = 48 };
/* With this many heads, each is one task, which packs its keys and uses them while they are in the cache. */
enum { MANY_HEADS = 32 };

typedef Floats Pair[2];
/* A span of each row. With one line more than that, the rows do not compete for one set of the cache. */
typedef Floats Rows[ROWS][(SPAN_KEYS + 16) / LANES];

/* The rows of a key head are its query heads' queries, one head after another. */
typedef struct {
    const Attention *attention;
    size_t rows, tasks_in_head, key_panels, channel_panels, head_pairs;
    Pair *packed; /* For each head, its keys as [panel][channel] and then its values as [panel][key]. */
    atomic_bool lacks_memory;
} Work;

INLINE void multiply_rows(const int rows, const Rows *x, const Pair *panel, size_t depth, Pair *results) {
    Pair sums[ROWS] = {0};
    for (size_t first = 0; first < depth; first += SPAN_KEYS, x++) {
        for (size_t i = 0; i < smaller(SPAN_KEYS, depth - first); i++) {
            Floats left = panel[first + i][0], right = panel[first + i][1];
            UNROLLED
            for (int row = 0; row < rows; row++) {
                float factor = ((const float *)(*x)[row])[i];
                sums[row][0] += factor * left, sums[row][1] += factor * right;
            }
        }
    }
    UNROLLED
    for (int i = 0; i < 2 * rows; i++) results[i / 2][i % 2] = sums[i / 2][i % 2];
}

static __attribute__((noinline)) void multiply_tile(size_t rows, const Rows *x, const Pair *panel, size_t depth,
                                                    Pair *results) {
    if (rows > 2 * ROWS / 3) multiply_rows(ROWS, x, panel, depth, results);
    else if (rows > ROWS / 3) multiply_rows(2 * ROWS / 3, x, panel, depth, results);
    else multiply_rows(ROWS / 3, x, panel, depth, results);
}

static void pack_head(const Work *work, size_t number, Pair *keys) {
    const Attention *a = work->attention;
    size_t stride = a->key_heads * a->width,
           first = number / a->key_heads * a->keys * stride + number % a->key_heads * a->width;
    Pair *values = keys + work->key_panels * a->width;
    memset(values - a->width, 0, a->width * sizeof(Pair));
    for (size_t key = 0; key < a->keys; key++, first += stride) {
        float *restrict column = (float *)(keys + key / COLUMNS * a->width) + key % COLUMNS;
        const float *given = a->key + first;
        UNROLLED
        for (size_t channel = 0, width = a->width; channel < width; channel++)
            column[channel * COLUMNS] = given[channel];
        for (size_t i = 0; i < 2 * work->channel_panels; i++)
            values[i / 2 * a->keys + key][i % 2] =
                i * LANES < a->width ? load(a->value + first + i * LANES, a->width - i * LANES) : all(0);
    }
}

/* One query's weights for a span. Returns their sum, and gives the highest score. */
INLINE float weigh(Pair scores[][ROWS], size_t place, size_t keys, const float *mask, Floats *weights, float *highest) {
    size_t vectors = parts_of(keys, LANES);
    Floats top = all(-FLT_MAX), sum = {0};
    for (size_t i = 0; i < vectors; i++) {
        Floats score = scores[i / 2][place][i % 2];
        if (mask) score += at_least(load(mask + i * LANES, keys - i * LANES) * LOG2_E, all(-FLT_MAX));
        sum += 0 * score; /* `two_to` would make a number of a NaN. */
        if (i + 1 == vectors) score = only_first(score, keys - i * LANES);
        top = at_least(top, weights[i] = score);
    }
    top = all(*highest = maximum_of(top));
    for (size_t i = 0; i < vectors; i++) sum += weights[i] = weight_or_zero(weights[i] - top);
    return sum_of(sum);
}

static void attend_group(const Work *work, size_t number, const Pair *packed, size_t first_row, size_t rows,
                         Rows *queries, Pair mixed[][ROWS]) {
    const Attention *a = work->attention;
    size_t vectors = parts_of(a->width, LANES), places[ROWS], mask_places[ROWS], batch = number / a->key_heads;
    Rows weights;
    Pair scores[SPAN_KEYS / COLUMNS][ROWS], sums[ROWS];
    memset(mixed, 0, work->channel_panels * sizeof *mixed);

    size_t head = number % a->key_heads * (a->heads / a->key_heads) + first_row / a->queries,
           query = first_row % a->queries;
    for (size_t place = 0; place < rounded_up(rows, ROWS / 3); place++) {
        places[place] = ((batch * a->queries + query) * a->heads + head) * a->width;
        mask_places[place] = query * a->mask_strides[0] + head * a->mask_strides[1] + batch * a->mask_strides[2];
        for (size_t i = 0; i < a->width; i += LANES)
            queries[i / SPAN_KEYS][place][i % SPAN_KEYS / LANES] =
                load(a->query + places[place] + i, a->width - i) * (LOG2_E / sqrtf(a->width));
        if (place >= rows) memset(weights[place], 0, sizeof weights[place]);
        if (place + 1 < rows && ++query == a->queries) query = 0, head++;
    }

    Softmax softmax = new_softmax();
    for (size_t first = 0; first < a->keys; first += SPAN_KEYS) {
        size_t keys = smaller(SPAN_KEYS, a->keys - first);
        for (size_t i = 0; i < parts_of(keys, COLUMNS); i++)
            multiply_tile(rows, queries, packed + (first / COLUMNS + i) * a->width, a->width, scores[i]);
        float highest[LANES] = {0}, total[LANES] = {0};
        for (size_t place = 0; place < rows; place++) {
            const float *mask = a->mask ? a->mask + mask_places[place] + first : NULL;
            total[place] = weigh(scores, place, keys, mask, weights[place], highest + place);
        }
        add_span(&softmax, load(highest, LANES), load(total, LANES));
        for (size_t i = 0; i < work->channel_panels; i++) {
            multiply_tile(rows, &weights, packed + work->key_panels * a->width + i * a->keys + first, keys, sums);
            for (size_t place = 0; place < rows; place++) {
                UNROLLED
                for (int half = 0; half < 2; half++)
                    mixed[i][place][half] =
                        mixed[i][place][half] * softmax.kept[place] + sums[place][half] * softmax.share[place];
            }
        }
    }

    Floats factor = 1 / softmax.total;
    for (size_t place = 0; place < rows; place++)
        for (size_t i = 0; i < vectors; i++)
            store(a->result + places[place] + i * LANES, mixed[i / 2][place][i % 2] * factor[place],
                  a->width - i * LANES);
}

static void pack_task(void *opaque, size_t number) {
    const Work *work = opaque;
    pack_head(work, number, work->packed + number * work->head_pairs);
}

static void attend_task(void *opaque, size_t task) {
    Work *work = opaque;
    size_t number = task / work->tasks_in_head, rows = rounded_up(parts_of(work->rows, work->tasks_in_head), ROWS);
    size_t first = task % work->tasks_in_head * rows, end = smaller(first + rows, work->rows);
    /* Not on the stack: an attention over an image's channels has heads as wide as the image has pixels. */
    size_t spans = parts_of(work->attention->width, SPAN_KEYS), mixed_pairs = work->channel_panels * ROWS;
    Rows *queries =
        aligned_alloc(64, spans * sizeof(Rows) + (mixed_pairs + (work->packed ? 0 : work->head_pairs)) * sizeof(Pair));
    if (!queries) {
        work->lacks_memory = true;
        return;
    }
    Pair *mixed = (Pair *)(queries + spans),
         *packed = work->packed ? work->packed + number * work->head_pairs : mixed + mixed_pairs;
    if (!work->packed) pack_head(work, number, packed);
    for (; first < end; first += ROWS)
        attend_group(work, number, packed, first, smaller(ROWS, end - first), queries, (void *)mixed);
    free(queries);
}

bool attend_in_floats(const Attention *a, Threads *threads) {
    size_t heads = a->batch * a->key_heads;
    Work work = {.attention = a, .rows = a->heads / a->key_heads * a->queries, .tasks_in_head = 1};
    work.key_panels = parts_of(a->keys, COLUMNS), work.channel_panels = parts_of(a->width, COLUMNS);
    work.head_pairs = work.key_panels * a->width + work.channel_panels * a->keys;
    if (heads < MANY_HEADS) {
        if (!(work.packed = aligned_alloc(64, heads * work.head_pairs * sizeof(Pair)))) return false;
        work.tasks_in_head = parts_of(work.rows, ROWS_IN_TASK);
        threads->run(threads, pack_task, &work, heads);
    }
    threads->run(threads, attend_task, &work, heads * work.tasks_in_head);
    free(work.packed);
    return !work.lacks_memory;
}
