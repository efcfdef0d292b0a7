/* A linear layer in eight bits. One pass takes each row through the norm, smoothing and rotation to its levels.
 * A second multiplies, and finishes each tile with the bias, activation and residual while it is in the cache. */
#include <stdlib.h>

#include "kernels.h"
#include "tiles.h"

/* A task's rows stay in the second cache while its panels pass. */
enum { MOST_GROUPS_IN_TASK = 192 / ROWS, PANELS_IN_TASK = 64 / COLUMNS };

/* The packed weight is each block's limits, and then the panels. A gated panel has the gate in its left half. */
typedef struct {
    Floats scale[2], bias[2];
    PanelBlock levels[];
} Panel;

typedef struct {
    size_t blocks, panels, limits_bytes, panel_bytes, results_in_panel;
} Layout;

typedef struct {
    const Product *product;
    Layout layout;
    size_t groups, groups_in_task, tasks_across;
    RowsBlock *levels;
    float *steps;
} Work;

/* Each is x × sigmoid(x × P(x²)), with these coefficients of P. The last is a fit, within 4e-6 of the exact GELU. */
static const float ACTIVATIONS[ACTIVATION_COUNT][5] = {
    [SILU] = {1},
    [TANH_GELU] = {1.59576912f, 0.0713548163f},
    [ERF_GELU] = {1.59565844f, 0.0729314368f, -0.000245929969f, -6.19058194e-05f, 2.28015622e-06f},
};

static Layout layout_of(const WeightShape *shape) {
    Layout layout = {.blocks = parts_of(shape->inputs, BLOCK), .results_in_panel = shape->is_gated ? LANES : COLUMNS};
    for (int64_t i = 0; i < shape->outputs; i++) layout.panels += parts_of(shape->widths[i], layout.results_in_panel);
    layout.limits_bytes = rounded_up(layout.blocks * sizeof(Floats), 64);
    layout.panel_bytes = sizeof(Panel) + layout.blocks * sizeof(PanelBlock);
    return layout;
}

size_t taktd_packed_bytes(const WeightShape *shape) {
    if (shape->inputs < 1 || shape->inputs > MOST_INPUTS) return 0;
    if (shape->outputs < 1 || shape->outputs > (shape->is_gated ? 1 : MOST_OUTPUTS)) return 0;
    for (int64_t i = 0; i < shape->outputs; i++)
        if (shape->widths[i] < 1 || shape->widths[i] > INT32_MAX) return 0;
    Layout layout = layout_of(shape);
    return layout.limits_bytes + layout.panels * layout.panel_bytes;
}

static void pack_half(const int8_t *levels, size_t inputs, size_t stride, size_t count, Panel *panel, int half) {
    for (size_t input = 0; input < inputs; input += 4) {
        Ints four[4] = {0};
        for (size_t i = 0; i < smaller(4, inputs - input); i++)
            four[i] = load_bytes(levels + (input + i) * stride, count);
        panel->levels[input / BLOCK][input % BLOCK / 4][half] = interleaved(four[0], four[1], four[2], four[3]);
    }
}

bool taktd_pack(const WeightShape *shape, const int8_t *levels, const float *scale, const float *bias, char *packed) {
    Layout layout = layout_of(shape);
    size_t columns = shape->is_gated ? shape->widths[0] : 0, before = 0;
    for (int64_t i = 0; i < shape->outputs; i++) columns += shape->widths[i];
    memset(packed, 0, taktd_packed_bytes(shape));
    char *place = packed + layout.limits_bytes;
    for (int64_t i = 0; i < shape->outputs; before += shape->widths[i++]) {
        for (size_t first = 0, width = shape->widths[i]; first < width; first += layout.results_in_panel) {
            Panel *panel = (Panel *)place;
            for (int half = 0; half < 2; half++) {
                size_t result = first + (shape->is_gated ? 0 : half * LANES);
                size_t column = before + result + (shape->is_gated ? half * width : 0);
                if (result >= width) break;
                panel->scale[half] = load(scale + column, width - result);
                panel->bias[half] = load(bias + column, width - result);
                pack_half(levels + column, shape->inputs, columns, width - result, panel, half);
            }
            if (!find_limits(panel->levels, layout.blocks, (Floats *)packed)) return false;
            place += layout.panel_bytes;
        }
    }
    return true;
}

/* conditioning.py's rotation of 16 channels: as four by four, a reflection of each row and then of each column. */
INLINE void rotate(Floats x[16 / LANES]) {
    Floats total = {0};
    UNROLLED
    for (int i = 0; i < 16 / LANES; i++) {
        Floats pairs = x[i] + swapped(x[i], 1);
        x[i] = 0.5f * (pairs + swapped(pairs, 2)) - x[i];
        total = i ? total + x[i] : x[i];
    }
    UNROLLED
    for (int distance = 4; distance < LANES; distance *= 2) total += swapped(total, distance);
    UNROLLED
    for (int i = 0; i < 16 / LANES; i++) x[i] = 0.5f * total - x[i];
}

/* The sum of x − centre, or of its squares. */
INLINE float total_around(const float *x, size_t count, float centre, bool of_squares) {
    Floats sums[4] = {0};
    size_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        UNROLLED
        for (int j = 0; j < 4; j++) {
            Floats away = load(x + i + j * LANES, LANES) - centre;
            sums[j] += of_squares ? away * away : away;
        }
    }
    Floats sum = sums[0] + sums[1] + sums[2] + sums[3];
    for (; i < count; i += LANES) {
        Floats away = (Floats)((Ints)(load(x + i, count - i) - centre) & first_lanes(count - i));
        sum += of_squares ? away * away : away;
    }
    return sum_of(sum);
}

/* Up to 16 inputs from `first` on, as the product is to see them. */
INLINE Floats condition(const Product *p, const float *x, size_t first, size_t count, float mean, float factor,
                        Floats *row, Floats peak) {
    Floats values[16 / LANES] = {0};
    UNROLLED
    for (size_t i = 0; i < 16 / LANES; i++) {
        size_t at = first + i * LANES, left = count - i * LANES;
        if (i * LANES >= count) break;
        values[i] = load(x + at, left);
        if (p->norm) values[i] = (values[i] - mean) * factor * load(p->gain + at, left);
        if (p->shift) values[i] += load(p->shift + at, left);
        if (p->smoothing) values[i] *= load(p->smoothing + at, left);
    }
    if (p->rotates) rotate(values);
    UNROLLED
    for (int i = 0; i < 16 / LANES; i++) peak = wider(peak, row[first / LANES + i] = values[i]);
    return peak;
}

static void round_group(void *opaque, size_t group) {
    const Work *work = opaque;
    const Product p = *work->product;
    size_t inputs = p.shape.inputs, blocks = work->layout.blocks, rows = smaller(ROWS, p.rows - group * ROWS);
    RowsBlock *levels = work->levels + group * blocks;
    Floats row[blocks * VECTORS];
    memset(row + (blocks - 1) * VECTORS, 0, BLOCK * sizeof(float));
    if (rows < ROWS) memset(levels, 0, blocks * sizeof *levels);
    for (size_t place = 0; place < rows; place++) {
        const float *x = p.x + (group * ROWS + place) * inputs;
        float mean = p.norm == LAYER_NORM ? total_around(x, inputs, 0, false) / inputs : 0;
        float factor = p.norm ? 1 / sqrtf(total_around(x, inputs, mean, true) / inputs + p.epsilon) : 1;
        Floats peak = {0};
        size_t first = 0;
        for (; first + 16 <= inputs; first += 16) peak = condition(&p, x, first, 16, mean, factor, row, peak);
        if (first < inputs) peak = condition(&p, x, first, inputs - first, mean, factor, row, peak);
        work->steps[group * ROWS + place] =
            round_signed_row(row, blocks, peak_of(peak), (const Floats *)p.packed, levels, place);
    }
}

/* Short loops one after another: in a single one, each value's long chain of steps would stall the processor. */
INLINE void activate(Floats *x, size_t count, size_t stride, enum Activation activation) {
    Floats power[2 * ROWS];
    const float *c = ACTIVATIONS[activation];
    /* Below -25, each is within 1e-9 of zero. */
    for (size_t i = 0; i < count; i += stride) x[i] = at_least(x[i], all(activation == RELU ? 0 : -25));
    if (activation == RELU) return;
    for (size_t i = 0; i < count; i += stride) {
        Floats near = at_most(x[i], all(25)), square = near * near, rest = all(0);
        if (activation == ERF_GELU) rest = ((c[4] * square + c[3]) * square + c[2]) * square;
        power[i] = (-LOG2_E * near) * ((rest + c[1]) * square + c[0]);
    }
    for (size_t i = 0; i < count; i += stride)
        power[i] = two_to(at_most(at_least(power[i], all(LOWEST_POWER)), all(-LOWEST_POWER)));
    for (size_t i = 0; i < count; i += stride) x[i] /= 1 + power[i];
}

/* `place` is that of the tile's first result in its output, and `count` the results from there to the row's end. */
INLINE void finish_tile(const Product *p, const Panel *panel, Results *y, const float *steps, size_t rows,
                        float *output, size_t place, size_t width, size_t count) {
    const bool is_gated = p->shape.is_gated;
    const float *residual = p->residual;
    for (size_t row = 0; row < rows; row++) {
        UNROLLED
        for (int half = 0; half < 2; half++)
            y[row][half] = y[row][half] * panel->scale[half] * steps[row] + panel->bias[half];
    }
    if (p->activation) activate((Floats *)y, 2 * rows, 1 + is_gated, p->activation);
    for (size_t row = 0; row < rows; row++, place += width) {
        if (is_gated) y[row][0] *= y[row][1];
        UNROLLED
        for (size_t half = 0; half < 2; half++) {
            if (half && (is_gated || count <= LANES)) break;
            Floats result = y[row][half];
            if (residual) result += load(residual + place + half * LANES, count - half * LANES);
            store(output + place + half * LANES, result, count - half * LANES);
        }
    }
}

static void multiply_panels(void *opaque, size_t task) {
    const Work *work = opaque;
    const Product *p = work->product;
    const Layout layout = work->layout;
    size_t first_group = task / work->tasks_across * work->groups_in_task,
           first_panel = task % work->tasks_across * PANELS_IN_TASK;
    size_t groups = smaller(work->groups_in_task, work->groups - first_group);
    Pair starts[starts_for(layout.blocks)];
    Results sums[ROWS];
    for (size_t number = first_panel; number < smaller(first_panel + PANELS_IN_TASK, layout.panels); number++) {
        const Panel *panel = (const Panel *)(p->packed + layout.limits_bytes + number * layout.panel_bytes);
        size_t output = 0, column = number * layout.results_in_panel;
        while (column >= (size_t)p->shape.widths[output])
            column -= rounded_up(p->shape.widths[output++], layout.results_in_panel);
        size_t width = p->shape.widths[output];
        find_starts(panel->levels, layout.blocks, starts);
        for (size_t i = 0; i < groups; i++) {
            size_t group = first_group + i, rows = smaller(ROWS, p->rows - group * ROWS),
                   place = group * ROWS * width + column;
            for (size_t row = 0; row < rows; row++) {
                for (size_t at = place + row * width; at < place + row * width + layout.results_in_panel; at += 16) {
                    __builtin_prefetch(p->outputs[output] + at, 1);
                    if (p->residual) __builtin_prefetch(p->residual + at);
                }
            }
            /* With few rows, each weight comes from memory just once, and would keep the sums waiting. */
            const char *coming = (const char *)panel + (i < 4 ? (4 + i) * layout.panel_bytes / 4 : 0);
            multiply_tile(rows, work->levels + group * layout.blocks, panel->levels, layout.blocks, starts, coming,
                          sums);
            const float *steps = work->steps + group * ROWS;
            if (width - column >= COLUMNS)
                finish_tile(p, panel, sums, steps, rows, p->outputs[output], place, width, COLUMNS);
            else finish_tile(p, panel, sums, steps, rows, p->outputs[output], place, width, width - column);
        }
    }
}

bool multiply(const Product *product, Threads *threads) {
    if (!product->rows) return true;
    Work work = {.product = product, .layout = layout_of(&product->shape), .groups = parts_of(product->rows, ROWS)};
    work.groups_in_task = parts_of(work.groups, parts_of(work.groups, MOST_GROUPS_IN_TASK));
    work.tasks_across = parts_of(work.layout.panels, PANELS_IN_TASK);
    size_t levels_bytes = work.groups * work.layout.blocks * sizeof(RowsBlock);
    if (!(work.levels = aligned_alloc(64, rounded_up(levels_bytes + product->rows * sizeof(float), 64)))) return false;
    work.steps = (float *)((char *)work.levels + levels_bytes);
    threads->run(threads, round_group, &work, work.groups);
    threads->run(threads, multiply_panels, &work, parts_of(work.groups, work.groups_in_task) * work.tasks_across);
    free(work.levels);
    return true;
}
