/* What the kernels offer to the operators. They know nothing of ONNX Runtime. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

/* A row of inputs lies on the stack, and 127 × 128 × this fits a 32-bit sum. */
enum { MOST_INPUTS = 65536, MOST_OUTPUTS = 4, WIDEST_INTEGER_HEAD = 1024 };

/* `run` calls `task` once for each index below `count`, from any threads, and returns when all have ended. */
typedef struct Threads {
    void (*run)(struct Threads *threads, void (*task)(void *work, size_t index), void *work, size_t count);
} Threads;

/* library.py has the same numbers. */
enum Norm { NO_NORM, LAYER_NORM, RMS_NORM };
enum Activation { NO_ACTIVATION, RELU, SILU, TANH_GELU, ERF_GELU, ACTIVATION_COUNT };

/* A weight's columns are those of each output in turn. A gated one has one output, and twice its columns. */
typedef struct {
    int64_t inputs, is_gated, outputs, widths[MOST_OUTPUTS];
} WeightShape;

/* A linear layer with the steps around it, in their order. Of the floats, all but `x` may be NULL. */
typedef struct {
    size_t rows;
    const float *x;
    enum Norm norm;
    float epsilon;
    const float *gain, *shift, *smoothing;
    bool rotates;
    WeightShape shape;
    const char *packed;
    enum Activation activation;
    const float *residual;
    float *outputs[MOST_OUTPUTS];
} Product;

/* Tensors are (batch, tokens, heads × width). The mask, if any, is added to the scores. */
typedef struct {
    size_t batch, queries, keys, heads, key_heads, width;
    const float *query, *key, *value, *mask;
    size_t mask_strides[3]; /* From one query, head and batch to the next. */
    float *result;
} Attention;

/* 0 for a shape that the kernel does not take. Otherwise a multiple of 64, to which `packed` must be aligned. */
EXPORTED size_t taktd_packed_bytes(const WeightShape *shape);
/* `levels` is (inputs, columns). False if they could saturate a sum. */
EXPORTED bool taktd_pack(const WeightShape *shape, const int8_t *levels, const float *scale, const float *bias,
                         char *packed);

/* These return false if there is no memory. */
bool multiply(const Product *product, Threads *threads);
bool attend_in_integers(const Attention *attention, Threads *threads);
bool attend_in_floats(const Attention *attention, Threads *threads);
