/* Types that every part of the C ABI shares. The ABI is C99, and no function of it throws.
 *
 * A call that returns no dyt_status cannot fail. No call keeps a pointer that it is given, and
 * every string that one returns is static, except dyt_last_error's. Any thread may make any call
 * of this header at any time, except as dyt_pool_destroy says.
 *
 * Later releases add calls and constants, and change none but DYT_SQUASH_COUNT. Only a struct with
 * a struct_size can grow. Take a status that you do not know as a failure. */
#ifndef DYT_BASE_H
#define DYT_BASE_H

#include <stddef.h>
#include <stdint.h>

#ifdef DYT_STATIC
#define DYT_API
#else
#define DYT_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Enumerations travel as int32_t, so that an unknown value is an error and not undefined. */
typedef int32_t dyt_status;
enum {
  DYT_OK = 0,
  DYT_ERROR_ARGUMENT = 1, /* nothing was written */
  DYT_ERROR_MEMORY = 2,   /* nothing was written */
  DYT_ERROR_INTERNAL = 3, /* the executor or the system failed; the outputs are unspecified */
  DYT_ERROR_DEVICE = 4    /* CUDA refused, or the library was built without it */
};

typedef int32_t dyt_dtype;
enum { DYT_FLOAT32 = 0, DYT_BFLOAT16 = 1, DYT_FLOAT16 = 2, DYT_FLOAT64 = 3 };

/* The squashes, as X(CONSTANT, Type, name). Append only: a position is a value of the ABI. */
#define DYT_SQUASHES(X)               \
  X(DYT_TANH, Tanh, tanh)             \
  X(DYT_ERF, Erf, erf)                \
  X(DYT_HARDTANH, Hardtanh, hardtanh) \
  X(DYT_SIGMOID, Sigmoid, sigmoid)    \
  X(DYT_ISRU, Isru, isru)

typedef int32_t dyt_squash;
#define DYT_SQUASH_CONSTANT(constant, type, name) constant,
enum { DYT_SQUASHES(DYT_SQUASH_CONSTANT) DYT_SQUASH_COUNT };
#undef DYT_SQUASH_CONSTANT

/* A row is a dense block of channels x inner elements. With channels last, inner is 1. For
 * (N, C, H, W) in that order in memory, the shape is {N, C, H * W}. An inner of 0 is an error
 * unless rows or channels is 0 too, so that leaving it out does not pass for an empty input. */
typedef struct dyt_shape {
  int64_t rows;
  int64_t channels;
  int64_t inner;
} dyt_shape;

/* Rows that are read. row_stride counts elements; 0 repeats one row. */
typedef struct dyt_tensor {
  const void* data;
  int64_t row_stride;
  dyt_dtype dtype;
} dyt_tensor;

/* Rows that are written. They must not overlap each other. */
typedef struct dyt_output {
  void* data;
  int64_t row_stride;
  dyt_dtype dtype;
} dyt_output;

typedef void (*dyt_task)(int64_t begin, int64_t end, void* closure);

/* The caller's threads. parallel_for calls task on ranges that cover [0, count) once, on any
 * threads, and returns 0 when all have ended, or another value if it failed. Wherever an executor
 * is asked for, NULL means the calling thread alone. */
typedef struct dyt_executor {
  int32_t (*parallel_for)(void* context, int64_t count, dyt_task task, void* closure);
  void* context;
} dyt_executor;

/* A ready executor with threads - 1 workers beside the caller: 1 to 1024 threads, or 0 for one a
 * core. Threads may share it; while it is busy, other calls run on their own thread. It does not
 * survive a fork. DYT_ERROR_ARGUMENT reports another count or a NULL pool, and DYT_ERROR_MEMORY or
 * DYT_ERROR_INTERNAL a thread that could not start; *pool is then unchanged. */
DYT_API dyt_status dyt_pool_create(int32_t threads, dyt_executor** pool);
/* Takes what dyt_pool_create gave, or NULL. No call may still be using it. */
DYT_API void dyt_pool_destroy(dyt_executor* pool);

/* Why the calling thread's last failed call failed. Valid until that thread's next failure
 * or its end, and empty before its first. The wording may change with a release. */
DYT_API const char* dyt_last_error(void);

/* Of the library that is running, as "major.minor.patch". */
DYT_API const char* dyt_version(void);
/* Both give NULL for an unknown value. */
DYT_API const char* dyt_squash_name(dyt_squash squash);
DYT_API const char* dyt_dtype_name(dyt_dtype dtype);

#ifdef __cplusplus
}
#endif

#endif
