/* Starting values for training a model with DyT from scratch. Every call is thread-safe.
 *
 * The structs may grow at their end. Zero one, set struct_size to its sizeof, and fill in what you
 * know: 0 always means "unknown" or "no".
 *
 * The only error is DYT_ERROR_ARGUMENT. It reports a missing pointer, a struct_size that is too
 * small, an unknown recipe or role, a width below 1, a negative depth or position, and an rms that
 * is negative or not finite. */
#ifndef DYT_RECIPE_H
#define DYT_RECIPE_H

#include "dyt/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The named recipes' values are fixed. Those of DYT_RECIPE_AUTO may improve with a release. */
typedef int32_t dyt_recipe;
enum {
  DYT_RECIPE_AUTO = 0,
  DYT_RECIPE_VISION = 1,
  DYT_RECIPE_LLM = 2,
  DYT_RECIPE_LLM_LOW_ATTENTION = 3
};

/* The place of the norm that a DyT replaces. */
typedef int32_t dyt_role;
enum {
  DYT_ROLE_UNKNOWN = 0,
  DYT_ROLE_ATTENTION = 1,     /* opens a residual branch that attends */
  DYT_ROLE_FEED_FORWARD = 2,  /* opens a branch that treats each token alone */
  DYT_ROLE_FINAL = 3,         /* follows the last block */
  DYT_ROLE_MIXER = 4,         /* opens a branch that mixes tokens by a scan or a convolution */
  DYT_ROLE_POST_NORM = 5,     /* sits on the residual stream, after an addition */
  DYT_ROLE_EMBEDDING = 6,     /* comes before the first block */
  DYT_ROLE_TRANSITION = 7,    /* sits between two stages of blocks */
  DYT_ROLE_BRANCH_OUTPUT = 8, /* closes a branch */
  DYT_ROLE_INNER = 9,         /* sits inside a branch that another norm opened */
  DYT_ROLE_QUERY_KEY = 10,    /* normalises queries, keys or values */
  DYT_ROLE_STEM = 11          /* belongs to a plain stack of convolutions before the first block */
};

/* One stack of residual blocks. A model that reads both text and images has two. */
typedef struct dyt_stream {
  size_t struct_size;
  int64_t width;           /* required */
  int64_t depth;           /* the number of residual branches */
  int64_t reads_tokens;    /* 1 if it starts from a table of token embeddings */
  double embedding_rms;    /* of that table, before any scale */
  int64_t follows_norms;   /* 1 to have each layer hand on no more than its norm did. For a stack
                              whose branches start so large that the usual start is chaotic. */
  int64_t zeroed_branches; /* 1 if most branches end in a layer that starts at zero */
} dyt_stream;

/* One layer of a stream. */
typedef struct dyt_site {
  size_t struct_size;
  dyt_role role;
  int32_t weight_is_fixed; /* 1 if the layer has no weight, or a trained one that must stay */
  double input_rms;        /* on a batch, with the norms in place and the embeddings scaled */
  int64_t position;        /* the residual branches before it, for an estimate of input_rms */
} dyt_site;

typedef struct dyt_start {
  size_t struct_size;
  double alpha;
  double weight; /* 1 where the weight is fixed */
} dyt_start;

/* The starting values of one layer. Its bias and shift start at 0. */
DYT_API dyt_status dyt_recipe_start(dyt_recipe recipe, const dyt_stream* stream,
                                    const dyt_site* site, dyt_start* start);

/* The starting value of the learned scalar that multiplies the embeddings, or 1 for no scalar. */
DYT_API dyt_status dyt_recipe_stream_scale(dyt_recipe recipe, const dyt_stream* stream,
                                           double* scale);

/* The largest share of itself by which a step of training should move an alpha that
 * DYT_RECIPE_AUTO started. */
DYT_API dyt_status dyt_recipe_alpha_step(const dyt_stream* stream, const dyt_site* site,
                                         double* share);

/* The named recipe on which DYT_RECIPE_AUTO builds for this stream, and a sentence in static
 * memory that says why, and what it changes. Either output may be NULL. */
DYT_API dyt_status dyt_recipe_choose(const dyt_stream* stream, dyt_recipe* recipe,
                                     const char** reason);

/* Both give NULL for an unknown value. */
DYT_API const char* dyt_recipe_name(dyt_recipe recipe);
DYT_API const char* dyt_role_name(dyt_role role);

#ifdef __cplusplus
}
#endif

#endif
