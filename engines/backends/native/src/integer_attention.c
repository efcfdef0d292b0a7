/* Attention with both of its products in eight bits, and the softmax between them inside the tiles.
 *
 * Keys and values are centred, and scaled for each channel. The mean key moves all of a query's scores alike, which
 * softmax ignores. The mean value is added at the end, and so stands in for the keys whose weight rounds to zero.
 * Each query has its own scale, and so have its weights within each span of keys.
 */
#include <stdlib.h>

#include "kernels.h"
#include "softmax.h"
#include "tiles.h"

enum { QUERIES_IN_TASK = 48, SPAN_BLOCKS = SPAN_KEYS / BLOCK };
/* In 16 bits, any two neighbours must stay within ±128. */
enum { TOP_LEVEL = SUMS_IN_16_BITS ? 64 : SIGNED_TOP };

/* One head's keys or values. */
typedef struct {
    Floats *mean, *step, *limits;
    PanelBlock
        *levels; /* Keys are [panel of keys][block of channels], and values [panel of channels][block of keys]. */
} Operand;

typedef Floats Span[SPAN_KEYS / LANES];

typedef struct {
    Operand keys, values;
    Pair *starts;
    size_t bytes;
} Head;

typedef struct {
    const Attention *attention;
    size_t channel_blocks, key_blocks, head_bytes;
    char *memory;
} Work;

static void *take(uintptr_t *next, size_t bytes) { return (void *)((*next += bytes) - bytes); }

static Head head_at(const Work *work, size_t number) {
    size_t panels = work->key_blocks * BLOCK / COLUMNS, vectors = work->channel_blocks * VECTORS;
    uintptr_t first = (uintptr_t)work->memory + number * work->head_bytes, next = first;
    Head head;
    for (int is_keys = 0; is_keys < 2; is_keys++) {
        Operand *operand = is_keys ? &head.keys : &head.values;
        operand->mean = take(&next, vectors * sizeof(Floats));
        operand->step = take(&next, vectors * sizeof(Floats));
        operand->limits = take(&next, (is_keys ? work->channel_blocks : work->key_blocks) * sizeof(Floats));
        operand->levels = take(&next, panels * work->channel_blocks * sizeof(PanelBlock));
    }
    head.starts = take(&next, panels * starts_for(work->channel_blocks) * sizeof(Pair));
    head.bytes = rounded_up(next - first, 64);
    return head;
}

/* Finds each channel's mean and step, and gives one over the step. */
static void measure(const float *x, size_t tokens, size_t stride, size_t width, const Operand *operand,
                    Floats *factor) {
    size_t vectors = parts_of(width, LANES);
    Floats sum[vectors], peak[vectors];
    memset(sum, 0, sizeof sum), memset(peak, 0, sizeof peak);
    for (size_t token = 0; token < tokens; token++)
        for (size_t i = 0; i < vectors; i++) sum[i] += load(x + token * stride + i * LANES, width - i * LANES);
    for (size_t i = 0; i < vectors; i++) operand->mean[i] = sum[i] / (float)tokens;
    for (size_t token = 0; token < tokens; token++)
        for (size_t i = 0; i < vectors; i++)
            peak[i] = wider(peak[i], load(x + token * stride + i * LANES, width - i * LANES) - operand->mean[i]);
    for (size_t i = 0; i < vectors; i++) {
        operand->step[i] = wider(peak[i], all(TINY)) / (float)TOP_LEVEL;
        factor[i] = 1 / operand->step[i];
    }
}

static void pack_head(void *opaque, size_t number) {
    const Work *work = opaque;
    const Attention *a = work->attention;
    const Head head = head_at(work, number);
    size_t stride = a->key_heads * a->width, blocks = work->channel_blocks, vectors = parts_of(a->width, LANES);
    size_t first = number / a->key_heads * a->keys * stride + number % a->key_heads * a->width;
    Floats factor[vectors], row[blocks * VECTORS];
    _Alignas(32) uint8_t rounded[BLOCK];
    memset(work->memory + number * work->head_bytes, 0, work->head_bytes), memset(row, 0, sizeof row);

    measure(a->key + first, a->keys, stride, a->width, &head.keys, factor);
    for (size_t key = 0; key < a->keys; key++) {
        for (size_t i = 0; i < vectors; i++)
            row[i] =
                (load(a->key + first + key * stride + i * LANES, a->width - i * LANES) - head.keys.mean[i]) * factor[i];
        for (size_t block = 0; block < blocks; block++) {
            round_block(row + block * VECTORS, 1, SIGNED_ZERO, rounded);
            UNROLLED
            for (int step = 0; step < STEPS; step++) {
                uint32_t four;
                memcpy(&four, rounded + 4 * step, sizeof four);
                four ^= 0x80808080;
                memcpy((char *)head.keys.levels[key / COLUMNS * blocks + block][step] + 4 * (key % COLUMNS), &four,
                       sizeof four);
            }
        }
    }
    for (size_t panel = 0; panel < work->key_blocks * BLOCK / COLUMNS; panel++) {
        find_starts(head.keys.levels + panel * blocks, blocks, head.starts + panel * starts_for(blocks));
        find_limits(head.keys.levels + panel * blocks, blocks, head.keys.limits);
    }

    measure(a->value + first, a->keys, stride, a->width, &head.values, factor);
    for (size_t key = 0; key < a->keys; key += 4) {
        for (size_t i = 0; i < vectors; i++) {
            Ints four[4] = {0};
            for (size_t j = 0; j < smaller(4, a->keys - key); j++) {
                Floats value = load(a->value + first + (key + j) * stride + i * LANES, a->width - i * LANES);
                four[j] = nearest((value - head.values.mean[i]) * factor[i]);
            }
            head.values.levels[i / 2 * work->key_blocks + key / BLOCK][key % BLOCK / 4][i % 2] =
                interleaved(four[0], four[1], four[2], four[3]);
        }
    }
    for (size_t panel = 0; panel < parts_of(vectors, 2); panel++)
        find_limits(head.values.levels + panel * work->key_blocks, work->key_blocks, head.values.limits);
}

/* Turns a span's scores into weights, and gives each row's highest score and the sum of its weights. */
INLINE void weigh(Results scores[][ROWS], size_t rows, size_t keys, const float *steps, Span *weights, float *highest,
                  float *total) {
    size_t panels = rounded_up(keys, BLOCK) / COLUMNS;
    for (size_t place = 0; place < rows; place++) {
        Results top = {all(-INFINITY), all(-INFINITY)};
        UNROLLED
        for (size_t i = 0; i < panels; i++) {
            UNROLLED
            for (size_t half = 0; half < 2; half++) {
                size_t first = i * COLUMNS + half * LANES;
                if (keys < SPAN_KEYS)
                    scores[i][place][half] = only_first(scores[i][place][half], keys - smaller(keys, first));
                top[half] = at_least(top[half], scores[i][place][half]);
            }
        }
        highest[place] = maximum_of(at_least(top[0], top[1]));
    }
    for (size_t place = 0; place < rows; place++) {
        Results sum = {0};
        float top = highest[place], step = steps[place];
        for (size_t i = 0; i < panels; i++) {
            UNROLLED
            for (size_t half = 0; half < 2; half++)
                sum[half] += weights[place][2 * i + half] = weight_of((scores[i][place][half] - top) * step);
        }
        total[place] = sum_of(sum[0] + sum[1]), highest[place] = top * step;
    }
}

static void attend_group(const Work *work, const Head *head, const float *query, float *result, size_t rows) {
    static const Pair no_starts[SPAN_BLOCKS];
    const Attention *a = work->attention;
    size_t stride = a->heads * a->width, blocks = work->channel_blocks, vectors = parts_of(a->width, LANES);
    RowsBlock queries[blocks], weights[SPAN_BLOCKS] = {0};
    Floats row[blocks * VECTORS], mixed[ROWS][blocks * VECTORS];
    Span spans[ROWS];
    Results scores[SPAN_KEYS / COLUMNS][ROWS], sums[ROWS];
    float steps[ROWS];
    memset(queries, 0, sizeof queries), memset(row, 0, sizeof row), memset(mixed, 0, sizeof mixed);

    for (size_t place = 0; place < rows; place++) {
        Floats peak = {0};
        for (size_t i = 0; i < vectors; i++)
            peak = wider(peak,
                         row[i] = load(query + place * stride + i * LANES, a->width - i * LANES) * head->keys.step[i]);
        steps[place] =
            round_signed_row(row, blocks, peak_of(peak), head->keys.limits, queries, place) * LOG2_E / sqrtf(a->width);
    }

    Softmax softmax = new_softmax();
    for (size_t first = 0; first < a->keys; first += SPAN_KEYS) {
        size_t keys = smaller(SPAN_KEYS, a->keys - first), span_blocks = parts_of(keys, BLOCK);
        for (size_t i = 0, panel = first / COLUMNS; i < span_blocks * BLOCK / COLUMNS; i++, panel++) {
            const PanelBlock *levels = head->keys.levels + panel * blocks;
            multiply_tile(rows, queries, levels, blocks, head->starts + panel * starts_for(blocks), levels, scores[i]);
        }
        float highest[LANES] = {0}, total[LANES] = {0}, weight_steps[ROWS];
        if (keys == SPAN_KEYS) weigh(scores, rows, SPAN_KEYS, steps, spans, highest, total);
        else weigh(scores, rows, keys, steps, spans, highest, total);
        for (size_t place = 0; place < rows; place++)
            weight_steps[place] =
                round_unsigned_row(spans[place], span_blocks, head->values.limits + first / BLOCK, weights, place);
        add_span(&softmax, load(highest, LANES), load(total, LANES));
        for (size_t i = 0; i < vectors; i += 2) {
            const PanelBlock *levels = head->values.levels + i / 2 * work->key_blocks + first / BLOCK;
            multiply_tile(rows, weights, levels, span_blocks, no_starts, levels, sums);
            for (size_t place = 0; place < rows; place++) {
                float kept = softmax.kept[place], share = softmax.share[place] * weight_steps[place];
                UNROLLED
                for (int half = 0; half < 2; half++)
                    mixed[place][i + half] = mixed[place][i + half] * kept + sums[place][half] * share;
            }
        }
    }

    for (size_t place = 0; place < rows; place++) {
        for (size_t i = 0; i < vectors; i++) {
            Floats y = mixed[place][i] * (1 / softmax.total[place]) * head->values.step[i] + head->values.mean[i];
            store(result + place * stride + i * LANES, y, a->width - i * LANES);
        }
    }
}

static void attend_queries(void *opaque, size_t task) {
    const Work *work = opaque;
    const Attention *a = work->attention;
    size_t tasks_in_head = parts_of(a->queries, QUERIES_IN_TASK), number = task / tasks_in_head,
           stride = a->heads * a->width;
    size_t first = task % tasks_in_head * QUERIES_IN_TASK, end = smaller(first + QUERIES_IN_TASK, a->queries);
    const Head head = head_at(work, number / (a->heads / a->key_heads));
    for (; first < end; first += ROWS) {
        size_t place = (number / a->heads * a->queries + first) * stride + number % a->heads * a->width;
        /* Rows lie too far apart for the processor to fetch the next ones by itself. */
        for (size_t row = ROWS; row < smaller(2 * ROWS, a->queries - first); row++) {
            for (size_t at = place + row * stride; at < place + row * stride + a->width; at += 16)
                __builtin_prefetch(a->query + at, 0, 2), __builtin_prefetch(a->result + at, 1, 2);
        }
        attend_group(work, &head, a->query + place, a->result + place, smaller(ROWS, end - first));
    }
}

bool attend_in_integers(const Attention *a, Threads *threads) {
    Work work = {.attention = a, .channel_blocks = parts_of(a->width, BLOCK), .key_blocks = parts_of(a->keys, BLOCK)};
    work.head_bytes = head_at(&work, 0).bytes;
    if (!(work.memory = aligned_alloc(64, a->batch * a->key_heads * work.head_bytes))) return false;
    threads->run(threads, pack_head, &work, a->batch * a->key_heads);
    threads->run(threads, attend_queries, &work, a->batch * a->heads * parts_of(a->queries, QUERIES_IN_TASK));
    free(work.memory);
    return true;
}
