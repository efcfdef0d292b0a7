/* The little of ONNX Runtime's C interface that the operators need, since its wheels come without headers.
 *
 * That interface is a table of functions to which releases only ever append, so a function's place in it is fixed.
 * A function that returns a status gives NULL for success.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The first that lends its threads to an operator. */
enum { ORT_VERSION = 17 };
enum { ORT_FAILURE = 1, ORT_BAD_ARGUMENT = 2 };
enum { ORT_FLOAT = 1, ORT_UINT8 = 2 };
enum { ORT_REQUIRED, ORT_OPTIONAL, ORT_VARIADIC };

typedef struct Status Status;
typedef struct Domain Domain;
typedef struct NodeInfo NodeInfo;
typedef struct Call Call;
typedef struct Value Value;
typedef struct ShapeInfo ShapeInfo;
typedef struct Operator Operator;

typedef void (*Function)(void);
typedef struct {
    const Function *(*table)(uint32_t version);
} ApiBase;

struct Operator {
    uint32_t version;
    Function old_create;
    const char *(*name)(const Operator *);
    const char *(*provider)(const Operator *);
    int (*input_type)(const Operator *, size_t);
    size_t (*input_count)(const Operator *);
    int (*output_type)(const Operator *, size_t);
    size_t (*output_count)(const Operator *);
    Function old_compute;
    void (*destroy)(void *node);
    int (*input_presence)(const Operator *, size_t);
    int (*output_presence)(const Operator *, size_t);
    int (*input_memory)(const Operator *, size_t);
    int (*fewest_variadic_inputs)(const Operator *);
    int (*variadic_inputs_are_alike)(const Operator *);
    int (*fewest_variadic_outputs)(const Operator *);
    int (*variadic_outputs_are_alike)(const Operator *);
    Status *(*create)(const Operator *, const Function *table, const NodeInfo *, void **node);
    Status *(*compute)(void *node, Call *);
    Function infer_shapes;
    int (*first_opset)(const Operator *);
    int (*last_opset)(const Operator *);
};

/* Each has the name that ONNX Runtime documents, and calls through `ort_table`. */
#define ORT_FUNCTION(place, result, ...) ((result (*)(__VA_ARGS__))ort_table[place])
#define CreateStatus ORT_FUNCTION(0, Status *, int, const char *)
#define CreateCustomOpDomain ORT_FUNCTION(26, Status *, const char *, Domain **)
#define CustomOpDomain_Add ORT_FUNCTION(27, Status *, Domain *, const Operator *)
#define AddCustomOpDomain ORT_FUNCTION(28, Status *, void *, Domain *)
#define GetTensorMutableData ORT_FUNCTION(51, Status *, const Value *, void **)
#define GetDimensionsCount ORT_FUNCTION(61, Status *, const ShapeInfo *, size_t *)
#define GetDimensions ORT_FUNCTION(62, Status *, const ShapeInfo *, int64_t *, size_t)
#define GetTensorTypeAndShape ORT_FUNCTION(65, Status *, const Value *, ShapeInfo **)
#define KernelInfoGetAttribute_float ORT_FUNCTION(85, Status *, const NodeInfo *, const char *, float *)
#define KernelInfoGetAttribute_int64 ORT_FUNCTION(86, Status *, const NodeInfo *, const char *, int64_t *)
#define KernelContext_GetInputCount ORT_FUNCTION(88, Status *, const Call *, size_t *)
#define KernelContext_GetOutputCount ORT_FUNCTION(89, Status *, const Call *, size_t *)
#define KernelContext_GetInput ORT_FUNCTION(90, Status *, const Call *, size_t, const Value **)
#define KernelContext_GetOutput ORT_FUNCTION(91, Status *, Call *, size_t, const int64_t *, size_t, const Value **)
#define ReleaseTensorTypeAndShapeInfo ORT_FUNCTION(99, void, ShapeInfo *)
#define KernelInfoGetAttributeArray_int64                                                                              \
    ORT_FUNCTION(163, Status *, const NodeInfo *, const char *, int64_t *, size_t *)
#define KernelContext_ParallelFor                                                                                      \
    ORT_FUNCTION(274, Status *, const Call *, void (*)(void *, size_t), size_t, size_t, void *)
