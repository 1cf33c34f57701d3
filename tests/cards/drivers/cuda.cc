// The calls of CUDA, cuDNN and NCCL that need behaviour. Every other one is made to trace its name and succeed.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "card.h"

namespace {

constexpr int COMPUTE_MAJOR = 8, COMPUTE_MINOR = 0;  // an A100
constexpr int OUT_OF_MEMORY = 2, OLD_DRIVER = 35, ILLEGAL_ADDRESS = 700;
constexpr int CUBLAS_BAD_VALUE = 7, CUDNN_BAD_PARAMETER = 3, CUDNN_UNSUPPORTED = 9, NCCL_BAD_USAGE = 5;

// CUDA 11's cudaDeviceProp, as far as MindSpore reads it.
struct Properties {
  char name[288];
  size_t memory, shared_memory;
  int registers, warp;
  size_t pitch;
  int threads, block[3], grid[3], clock;
  size_t constant_memory;
  int major, minor, unread[5], processors;
};

// Kernels size their outputs from cuDNN's descriptors, so these keep the shape.
struct Descriptor { int type; size_t count; };

int describe(Descriptor *descriptor, int type, int rank, const int *shape) {
  if (rank > 8) return CUDNN_UNSUPPORTED;
  *descriptor = {type, 1};
  for (int axis = 0; axis < rank; axis++) {
    if (shape[axis] <= 0) return CUDNN_BAD_PARAMETER;
    descriptor->count *= shape[axis];
  }
  return 0;
}

int product(int transpose_a, int transpose_b, int m, int n, int k, int batch, int type, int compute, int lda, int ldb,
            int ldc) {
  const char *precision = type == 2 ? "f16" : type == 14 ? "bf16" : compute == 77 ? "tf32" : "f32";
  trace("cublasGemm %s batch=%d m=%d n=%d k=%d", precision, batch, m, n, k);
  return lda < (transpose_a ? k : m) || ldb < (transpose_b ? n : k) || ldc < m ? CUBLAS_BAD_VALUE : 0;
}

int collective(const char *name, const void *sent, void *received, size_t count, int type, Group *group, int root = 0) {
  const char *names[] = {"i8", "u8", "i32", "u32", "i64", "u64", "f16", "f32", "f64", "bf16"};
  const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return take_part(group, {name, names[type], count * sizes[type], root}, sent, received) ? 0 : NCCL_BAD_USAGE;
}

}  // namespace

extern "C" {

// The runtime and the driver
int cudaGetDeviceCount(int *count) {
  *count = card_count();
  return told_to_fail(__func__) ? OLD_DRIVER : 0;
}
int cudaGetDeviceProperties(Properties *properties) {
  *properties = {"Stand-in GPU", card_capacity(), 49152, 65536, 32, 0, 1024, {1024, 1024, 64},
                 {INT32_MAX, 65535, 65535}, 0, 0, COMPUTE_MAJOR, COMPUTE_MINOR, {}, 108};
  return 0;
}
int cuDeviceGetAttribute(int *value, int which) {
  *value = which == 75 ? COMPUTE_MAJOR : which == 76 ? COMPUTE_MINOR : 1024;
  return 0;
}
int cudaMemGetInfo(size_t *left, size_t *all) { *left = card_free_bytes(), *all = card_capacity(); return 0; }
int cudaMalloc(void **block, size_t size) { return (*block = card_allocate(size)) ? 0 : OUT_OF_MEMORY; }
int cudaFree(void *block) { card_release(block); return 0; }
int cudaHostAlloc(void **block, size_t size) { *block = malloc(size); return 0; }
int cudaFreeHost(void *block) { free(block); return 0; }
int cudaMemcpy(void *to, const void *from, size_t size) { card_copy(to, from, size); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { card_copy(to, from, size); return 0; }
int cudaStreamSynchronize() { TRACE; return told_to_fail(__func__) ? ILLEGAL_ADDRESS : 0; }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 0; return 0; }
const char *cudaGetErrorName(int) { return "cudaError"; }
const char *cudaGetErrorString(int error) {
  if (error == OLD_DRIVER) return "CUDA driver version is insufficient for CUDA runtime version";
  return error == OUT_OF_MEMORY ? "out of memory" : "an illegal memory access was encountered";
}
int nvrtcVersion(int *major, int *minor) { *major = 11, *minor = 8; return 0; }
GIVES_HANDLE(cudaStreamCreate) GIVES_HANDLE(cudaStreamCreateWithFlags) GIVES_HANDLE(cudaStreamCreateWithPriority)
GIVES_HANDLE(cudaEventCreate) GIVES_HANDLE(cudaEventCreateWithFlags)
GIVES_HANDLE(cuModuleLoadDataEx) GIVES_HANDLE(cuModuleGetFunction)
GIVES_HANDLE(curandCreateGenerator) GIVES_HANDLE(cusolverDnCreate) GIVES_HANDLE(cusparseCreate)

// cuBLAS
GIVES_HANDLE(cublasCreate_v2)
int cublasGetMathMode(void *, int *mode) { *mode = 0; return 0; }
int cublasSetMathMode(void *, int mode) { trace("%s %d", __func__, mode); return 0; }
int cublasGemmEx(void *, int ta, int tb, int m, int n, int k, void *, void *, int type, int lda, void *, int, int ldb,
                 void *, void *, int, int ldc, int compute) {
  return product(ta, tb, m, n, k, 1, type, compute, lda, ldb, ldc);
}
int cublasGemmStridedBatchedEx(void *, int ta, int tb, int m, int n, int k, void *, void *, int type, int lda, long,
                               void *, int, int ldb, long, void *, void *, int, int ldc, long, int batch, int compute) {
  return product(ta, tb, m, n, k, batch, type, compute, lda, ldb, ldc);
}

// cuDNN
GIVES_HANDLE(cudnnCreate) GIVES_HANDLE(cudnnCreateActivationDescriptor)
GIVES_HANDLE(cudnnCreateOpTensorDescriptor) GIVES_HANDLE(cudnnCreateReduceTensorDescriptor)
int cudnnCreateTensorDescriptor(Descriptor **descriptor) { *descriptor = new Descriptor{}; return 0; }
int cudnnSetTensor4dDescriptor(Descriptor *descriptor, int, int type, int n, int c, int h, int w) {
  const int shape[] = {n, c, h, w};
  return describe(descriptor, type, 4, shape);
}
int cudnnSetTensorNdDescriptor(Descriptor *descriptor, int type, int rank, const int *shape) {
  return describe(descriptor, type, rank, shape);
}
int cudnnSetTensorNdDescriptorEx(Descriptor *descriptor, int, int type, int rank, const int *shape) {
  return describe(descriptor, type, rank, shape);
}
int cudnnGetTensorSizeInBytes(Descriptor *descriptor, size_t *size) {
  const size_t sizes[] = {4, 8, 2, 1, 4, 4, 1, 4, 32, 2, 8};
  *size = descriptor->count * sizes[descriptor->type];
  return 0;
}
int cudnnGetReductionWorkspaceSize(void *, void *, void *, void *, size_t *size) { *size = 0; return 0; }
int cudnnGetReductionIndicesSize(void *, void *, void *, void *, size_t *size) { *size = 0; return 0; }
const char *cudnnGetErrorString(int) { return "bad parameter"; }

// NCCL
struct UniqueId { char bytes[128]; };
int ncclCommInitRank(Group **group, int size, UniqueId, int rank) { TRACE; *group = new Group{rank, size}; return 0; }
int ncclAllReduce(const void *sent, void *received, size_t count, int type, int, Group *group) {
  return collective("AllReduce", sent, received, count, type, group);
}
int ncclReduceScatter(const void *sent, void *received, size_t count, int type, int, Group *group) {
  return collective("ReduceScatter", sent, received, count * group->size, type, group);
}
int ncclAllGather(const void *sent, void *received, size_t count, int type, Group *group) {
  return collective("AllGather", sent, received, count, type, group);
}
int ncclBroadcast(const void *sent, void *received, size_t count, int type, int root, Group *group) {
  return collective("Broadcast", sent, received, count, type, group, root);
}
const char *ncclGetErrorString(int) { return "the ranks made different collectives"; }

}  // extern "C"

// A helper of MindSpore's own kernel library, whose result the plugin uses.
int RoundUpPower2(int value) {
  int power = 1;
  while (power < value) power *= 2;
  return power;
}
