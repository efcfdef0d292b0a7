/* The kernels as ONNX Runtime's custom operators. Every shape is checked here, so no graph can make them stray. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "onnxruntime_abi.h"

#define TRY(call)                                                                                                      \
    for (Status *failure = (call); failure;) return failure
#define REQUIRE(condition, message)                                                                                    \
    if (!(condition)) return CreateStatus(ORT_BAD_ARGUMENT, message)

enum { MOST_AXES = 16 };
enum { X, WEIGHTS, GAIN, SHIFT, SMOOTHING, RESIDUAL, PRODUCT_INPUTS };
enum { QUERY, KEY, VALUE, MASK, ATTENTION_INPUTS };

static const Function *ort_table;

/* An input that was left out has no axes and a size of 0. */
typedef struct {
    void *data;
    size_t axes, size;
    int64_t shape[MOST_AXES];
    bool is_given;
} Tensor;

typedef struct {
    Threads threads;
    const Call *call;
    Status *status;
} SessionThreads;

typedef struct {
    WeightShape shape;
    int64_t offset_bytes, norm, rotates, activation;
    float epsilon;
} ProductNode;

typedef struct {
    int64_t heads, key_heads, in_integers;
} AttentionNode;

static void run_tasks(Threads *threads, void (*task)(void *, size_t), void *work, size_t count) {
    SessionThreads *session = (SessionThreads *)threads;
    if (!session->status) session->status = KernelContext_ParallelFor(session->call, task, count, 0, work);
}

static Status *no_memory(void) { return CreateStatus(ORT_FAILURE, "there is no memory left for a native kernel"); }

static Status *read_inputs(const Call *call, Tensor *tensors, size_t most) {
    size_t count;
    TRY(KernelContext_GetInputCount(call, &count));
    for (size_t index = 0; index < count && index < most; index++) {
        const Value *value;
        ShapeInfo *info;
        Tensor *tensor = tensors + index;
        TRY(KernelContext_GetInput(call, index, &value));
        if (!(tensor->is_given = value)) continue;
        TRY(GetTensorMutableData(value, &tensor->data));
        TRY(GetTensorTypeAndShape(value, &info));
        Status *status = GetDimensionsCount(info, &tensor->axes);
        if (!status && tensor->axes <= MOST_AXES) status = GetDimensions(info, tensor->shape, tensor->axes);
        ReleaseTensorTypeAndShapeInfo(info);
        TRY(status);
        REQUIRE(tensor->axes <= MOST_AXES, "a tensor has more than 16 axes");
        tensor->size = 1;
        for (size_t axis = 0; axis < tensor->axes; axis++) tensor->size *= tensor->shape[axis];
    }
    return NULL;
}

static Status *make_output(Call *call, size_t index, Tensor *tensor) {
    const Value *value;
    TRY(KernelContext_GetOutput(call, index, tensor->shape, tensor->axes, &value));
    REQUIRE(value, "an output is missing");
    return GetTensorMutableData(value, &tensor->data);
}

static Status *keep(const void *node, size_t bytes, void **kept) {
    if (!(*kept = malloc(bytes))) return no_memory();
    memcpy(*kept, node, bytes);
    return NULL;
}

/* Counted from the last, as broadcasting does. */
static size_t length_of(const Tensor *tensor, size_t axis) {
    return axis < tensor->axes ? (size_t)tensor->shape[tensor->axes - 1 - axis] : 1;
}

static Status *create_product(const Operator *, const Function *, const NodeInfo *info, void **kept) {
    ProductNode node;
    size_t outputs = MOST_OUTPUTS;
    TRY(KernelInfoGetAttributeArray_int64(info, "widths", node.shape.widths, &outputs));
    node.shape.outputs = outputs;
    TRY(KernelInfoGetAttribute_int64(info, "input_width", &node.shape.inputs));
    TRY(KernelInfoGetAttribute_int64(info, "is_gated", &node.shape.is_gated));
    TRY(KernelInfoGetAttribute_int64(info, "offset_bytes", &node.offset_bytes));
    TRY(KernelInfoGetAttribute_int64(info, "norm", &node.norm));
    TRY(KernelInfoGetAttribute_int64(info, "rotates", &node.rotates));
    TRY(KernelInfoGetAttribute_int64(info, "activation", &node.activation));
    TRY(KernelInfoGetAttribute_float(info, "epsilon", &node.epsilon));
    REQUIRE(taktd_packed_bytes(&node.shape) && node.offset_bytes >= 0, "the weight's shape is out of range");
    REQUIRE(!node.rotates || node.shape.inputs % 16 == 0, "a rotation needs a multiple of 16 inputs");
    REQUIRE((uint64_t)node.norm <= RMS_NORM && (uint64_t)node.activation < ACTIVATION_COUNT,
            "unknown norm or activation");
    return keep(&node, sizeof node, kept);
}

/* For a residual of another shape than the product's. Which it is shows only at run time. */
static Status *add_broadcast(Call *call, const Tensor *a, const Tensor *b) {
    Tensor sum = {.axes = a->axes > b->axes ? a->axes : b->axes, .size = 1};
    for (size_t axis = 0; axis < sum.axes; axis++) {
        size_t ours = length_of(a, axis), theirs = length_of(b, axis);
        REQUIRE(ours == theirs || ours == 1 || theirs == 1, "the residual's shape does not fit the product's");
        sum.size *= sum.shape[sum.axes - 1 - axis] = ours == 1 ? theirs : ours;
    }
    TRY(make_output(call, 0, &sum));
    for (size_t width = length_of(&sum, 0), first = 0; first < sum.size; first += width) {
        const float *rows[2];
        for (int i = 0; i < 2; i++) {
            const Tensor *term = i ? b : a;
            rows[i] = term->data;
            for (size_t axis = 1, rest = first / width, stride = length_of(term, 0); axis < sum.axes; axis++) {
                rows[i] += rest % length_of(&sum, axis) % length_of(term, axis) * stride;
                rest /= length_of(&sum, axis), stride *= length_of(term, axis);
            }
        }
        size_t a_step = length_of(a, 0) > 1, b_step = length_of(b, 0) > 1;
        for (size_t i = 0; i < width; i++) ((float *)sum.data)[first + i] = rows[0][i * a_step] + rows[1][i * b_step];
    }
    return NULL;
}

static Status *compute_product(void *kept, Call *call) {
    const ProductNode *node = kept;
    Tensor in[PRODUCT_INPUTS] = {0};
    size_t inputs = node->shape.inputs, outputs;
    TRY(read_inputs(call, in, PRODUCT_INPUTS));
    TRY(KernelContext_GetOutputCount(call, &outputs));
    REQUIRE(outputs == (size_t)node->shape.outputs && (outputs == 1 || !in[RESIDUAL].is_given),
            "wrong number of outputs");
    REQUIRE(in[X].axes && length_of(in + X, 0) == inputs, "the input's width is not the weight's");
    REQUIRE(node->offset_bytes + taktd_packed_bytes(&node->shape) <= in[WEIGHTS].size,
            "the packed weights are too short");
    REQUIRE(((uintptr_t)in[WEIGHTS].data + node->offset_bytes) % 64 == 0, "the packed weights are not aligned");
    REQUIRE(in[GAIN].is_given == (node->norm != NO_NORM), "a norm and its gain go together");
    for (int i = GAIN; i <= SMOOTHING; i++)
        REQUIRE(!in[i].is_given || in[i].size == inputs, "a gain, shift or smoothing needs one value for each input");

    Product product = {
        .rows = in[X].size / inputs,
        .x = in[X].data,
        .norm = node->norm,
        .epsilon = node->epsilon,
        .gain = in[GAIN].data,
        .shift = in[SHIFT].data,
        .smoothing = in[SMOOTHING].data,
        .rotates = node->rotates,
        .shape = node->shape,
        .packed = (char *)in[WEIGHTS].data + node->offset_bytes,
        .activation = node->activation,
    };
    Tensor y = in[X];
    y.shape[y.axes - 1] = node->shape.widths[0];
    bool broadcasts =
        in[RESIDUAL].is_given && (in[RESIDUAL].axes != y.axes || memcmp(in[RESIDUAL].shape, y.shape, sizeof y.shape));
    if (broadcasts) {
        if (!(y.data = product.outputs[0] = malloc(1 + product.rows * node->shape.widths[0] * sizeof(float))))
            return no_memory();
    } else {
        product.residual = in[RESIDUAL].data;
        for (size_t i = 0; i < outputs; i++) {
            y.shape[y.axes - 1] = node->shape.widths[i];
            TRY(make_output(call, i, &y));
            product.outputs[i] = y.data;
        }
    }
    SessionThreads session = {{run_tasks}, call, NULL};
    Status *status = multiply(&product, &session.threads) ? session.status : no_memory();
    if (broadcasts) {
        if (!status) status = add_broadcast(call, &y, in + RESIDUAL);
        free(y.data);
    }
    return status;
}

static Status *create_attention(const Operator *, const Function *, const NodeInfo *info, void **kept) {
    AttentionNode node;
    TRY(KernelInfoGetAttribute_int64(info, "heads", &node.heads));
    TRY(KernelInfoGetAttribute_int64(info, "key_heads", &node.key_heads));
    TRY(KernelInfoGetAttribute_int64(info, "in_integers", &node.in_integers));
    REQUIRE(node.heads > 0 && node.key_heads > 0 && node.heads % node.key_heads == 0, "key_heads must divide heads");
    return keep(&node, sizeof node, kept);
}

static Status *compute_attention(void *kept, Call *call) {
    const AttentionNode *node = kept;
    Tensor in[ATTENTION_INPUTS] = {0};
    TRY(read_inputs(call, in, ATTENTION_INPUTS));
    REQUIRE(in[QUERY].axes == 3 && in[KEY].axes == 3 && in[VALUE].axes == 3, "attention needs (batch, tokens, width)");
    Attention a = {
        .batch = in[QUERY].shape[0],
        .queries = in[QUERY].shape[1],
        .keys = in[KEY].shape[1],
        .heads = node->heads,
        .key_heads = node->key_heads,
        .width = in[QUERY].shape[2] / node->heads,
        .query = in[QUERY].data,
        .key = in[KEY].data,
        .value = in[VALUE].data,
        .mask = in[MASK].data,
    };
    REQUIRE(a.width && a.width * a.heads == length_of(in + QUERY, 0), "the heads must divide the queries' width");
    REQUIRE(!node->in_integers || (a.width <= WIDEST_INTEGER_HEAD && !in[MASK].is_given),
            "integer attention takes no mask, nor a head wider than 1024");
    REQUIRE(a.keys && length_of(in + KEY, 2) == a.batch && length_of(in + KEY, 0) == a.key_heads * a.width,
            "the keys do not fit the queries");
    REQUIRE(!memcmp(in[KEY].shape, in[VALUE].shape, sizeof in[KEY].shape), "the values do not fit the keys");
    if (in[MASK].is_given) {
        const size_t lengths[] = {a.queries, a.heads, a.batch};
        REQUIRE(in[MASK].axes <= 4 && length_of(in + MASK, 0) == a.keys, "the mask does not fit the keys");
        for (size_t i = 0, stride = a.keys; i < 3; stride *= length_of(in + MASK, ++i)) {
            size_t length = length_of(in + MASK, i + 1);
            REQUIRE(length == 1 || length == lengths[i], "the mask does not fit the queries");
            a.mask_strides[i] = length == 1 ? 0 : stride;
        }
    }
    Tensor result = in[QUERY];
    TRY(make_output(call, 0, &result));
    if (!result.size) return NULL;
    a.result = result.data;
    SessionThreads session = {{run_tasks}, call, NULL};
    return (node->in_integers ? attend_in_integers : attend_in_floats)(&a, &session.threads) ? session.status
                                                                                             : no_memory();
}

static bool is_product(const Operator *op) { return op->compute == compute_product; }
static const char *name(const Operator *op) { return is_product(op) ? "NativeProduct" : "NativeAttention"; }
static const char *provider(const Operator *) { return NULL; }
static size_t input_count(const Operator *op) { return is_product(op) ? (size_t)PRODUCT_INPUTS : ATTENTION_INPUTS; }
static int input_type(const Operator *op, size_t index) {
    return is_product(op) && index == WEIGHTS ? ORT_UINT8 : ORT_FLOAT;
}
static int input_presence(const Operator *op, size_t index) {
    return index < (is_product(op) ? (size_t)GAIN : MASK) ? ORT_REQUIRED : ORT_OPTIONAL;
}
static int input_memory(const Operator *, size_t) { return 0; }
static size_t output_count(const Operator *) { return 1; }
static int output_type(const Operator *, size_t) { return ORT_FLOAT; }
static int output_presence(const Operator *op, size_t) { return is_product(op) ? ORT_VARIADIC : ORT_REQUIRED; }
static int one(const Operator *) { return 1; }

#define OPERATOR(kind)                                                                                                 \
    {ORT_VERSION,  NULL, name, provider,       input_type,      input_count,  output_type,                             \
     output_count, NULL, free, input_presence, output_presence, input_memory, one,                                     \
     one,          one,  one,  create_##kind,  compute_##kind,  NULL,         one,                                     \
     one}
static const Operator OPERATORS[] = {OPERATOR(product), OPERATOR(attention)};

/* One domain serves every session, and lives as long as the process. */
static Status *shared_domain(Domain **shared) {
    static Domain *domain;
    if (!domain) {
        TRY(CreateCustomOpDomain("taktd", shared));
        for (size_t i = 0; i < sizeof OPERATORS / sizeof *OPERATORS; i++)
            TRY(CustomOpDomain_Add(*shared, OPERATORS + i));
        domain = *shared;
    }
    *shared = domain;
    return NULL;
}

EXPORTED Status *RegisterCustomOps(void *options, const ApiBase *base) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    Domain *domain;
    pthread_mutex_lock(&lock);
    if (!ort_table) ort_table = base->table(ORT_VERSION);
    Status *status = shared_domain(&domain);
    pthread_mutex_unlock(&lock);
    return status ? status : AddCustomOpDomain(options, domain);
}
