// A CUDA runtime and driver for one H100 whose kernels do nothing. It is preloaded in place of the real ones.
//
// All of torch's host code runs against it: argument checks, the caching allocator, streams, Inductor and Triton.
// Calls that are not defined here return success; stand_in.py generates those.
//
// Device memory is address space that cannot be touched, and copies from it give zeros. With STAND_IN_MEMORY set
// it is ordinary memory, so that an interpreter can compute in it.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define MiB (1ul << 20)
#define CARD_BYTES (81000 * MiB)
#define ADDRESS_SPACE (1ul << 45)  // never reused, so it is far larger than the card
#define MOST_THREADS 1024
#define MOST_SHARED_BYTES 232448
#define MOST_GRID_YZ 65535
#define MOST_RANGES 65536

// The tests read these.
long stand_in_launches;  // kernels and matrix products
long stand_in_syncs;     // times that the host waited for the device

// The process's CPU time in nanoseconds: at the last wait, and at the first launch and product since these were zeroed.
long stand_in_synced_at, stand_in_first_launch_at = -1, stand_in_first_product_at = -1;

static long cpu_time(void) {
  struct timespec now;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  return now.tv_sec * 1000000000l + now.tv_nsec;
}

static void count(long *counter) { __sync_add_and_fetch(counter, 1); }

static void note_if_first(long *moment) {
  if (!*moment) *moment = cpu_time();
}

static void *new_handle(void) {
  static long last = 16;
  return (void *)__sync_add_and_fetch(&last, 16);
}

// ---- The card

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return MOST_THREADS;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return MOST_GRID_YZ;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return MOST_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 * MiB;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
  *card = (struct cudaDeviceProp){
      .name = "NVIDIA H100 80GB HBM3",
      .totalGlobalMem = CARD_BYTES,
      .major = attribute(cudaDevAttrComputeCapabilityMajor),
      .warpSize = attribute(cudaDevAttrWarpSize),
      .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
      .maxThreadsPerBlock = MOST_THREADS,
      .maxThreadsDim = {MOST_THREADS, MOST_THREADS, attribute(cudaDevAttrMaxBlockDimZ)},
      .maxGridSize = {attribute(cudaDevAttrMaxGridDimX), MOST_GRID_YZ, MOST_GRID_YZ},
      .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = MOST_SHARED_BYTES,
      .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
      .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
  };
  return cudaSuccess;
}

// Defines a call that only writes `value` to its parameter `answer`.
#define ANSWER(result, name, parameters, value) \
  result name parameters {                      \
    *answer = value;                            \
    return 0;                                   \
  }

// STAND_IN_OLD_DRIVER makes it a machine whose driver is too old for this build of torch.
static int driver_version(void) { return getenv("STAND_IN_OLD_DRIVER") ? 11080 : CUDART_VERSION; }

cudaError_t cudaGetDeviceCount(int *devices) {
  *devices = 1;
  return driver_version() < CUDART_VERSION ? cudaErrorInsufficientDriver : cudaSuccess;
}

ANSWER(cudaError_t, cudaDriverGetVersion, (int *answer), driver_version())
ANSWER(cudaError_t, cudaRuntimeGetVersion, (int *answer), CUDART_VERSION)
ANSWER(cudaError_t, cudaGetDevice, (int *answer), 0)
ANSWER(cudaError_t, cudaDeviceGetAttribute, (int *answer, enum cudaDeviceAttr which, int device), attribute(which))
ANSWER(CUresult, cuDriverGetVersion, (int *answer), driver_version())
ANSWER(CUresult, cuDeviceGetCount, (int *answer), 1)
ANSWER(CUresult, cuDeviceGet, (CUdevice *answer, int index), index)
ANSWER(CUresult, cuDeviceGetAttribute, (int *answer, CUdevice_attribute which, CUdevice device), attribute(which))
ANSWER(CUresult, cuCtxGetDevice, (CUdevice *answer), 0)
ANSWER(CUresult, cuCtxGetCurrent, (CUcontext *answer), (CUcontext)16)
ANSWER(CUresult, cuGetErrorString, (CUresult error, const char **answer),
       error == CUDA_ERROR_NOT_SUPPORTED ? "operation not supported" : "the stand-in GPU refused a call")

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
  void *found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : succeed;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// ---- Memory. torch's allocators hold their own locks around these calls.

typedef struct {
  struct { char *start; size_t bytes; } ranges[MOST_RANGES];
  int count;
} Ranges;

static Ranges allocated, pinned;
static char *address_space;
static size_t address_space_used, card_bytes_used;

static void add_range(Ranges *list, void *start, size_t bytes) {
  if (list->count == MOST_RANGES) abort();
  list->ranges[list->count].start = start;
  list->ranges[list->count].bytes = bytes;
  list->count++;
}

static int find_range(const Ranges *list, const char *address) {
  for (int i = 0; i < list->count; i++)
    if (address >= list->ranges[i].start && address < list->ranges[i].start + list->ranges[i].bytes) return i;
  return -1;
}

static int on_device(const char *address) {
  return address_space && address >= address_space && address < address_space + ADDRESS_SPACE;
}

static enum cudaMemoryType memory_type(const void *address) {
  if (on_device(address)) return cudaMemoryTypeDevice;
  return find_range(&pinned, address) < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeHost;
}

static void *reserve(size_t bytes, int access) {
  return mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static void *new_addresses(size_t bytes) {
  if (!address_space) address_space = reserve(ADDRESS_SPACE, PROT_NONE);
  void *start = address_space + address_space_used;
  address_space_used += (bytes / (2 * MiB) + 2) * 2 * MiB;  // with a gap, where a stray access faults
  if (getenv("STAND_IN_MEMORY")) mprotect(start, bytes, PROT_READ | PROT_WRITE);
  return start;
}

cudaError_t cudaMalloc(void **address, size_t bytes) {
  if (card_bytes_used + bytes > CARD_BYTES) return cudaErrorMemoryAllocation;
  *address = new_addresses(bytes);
  card_bytes_used += bytes;
  add_range(&allocated, *address, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
  int i = find_range(&allocated, address);
  if (i >= 0) {
    card_bytes_used -= allocated.ranges[i].bytes;
    allocated.ranges[i] = allocated.ranges[--allocated.count];
  }
  return cudaSuccess;
}

// Expandable segments reserve addresses first, and then take the card's memory a page at a time. A page's handle is its
// size. STAND_IN_NO_MAPPING makes it a virtual GPU, which allows none of this.
CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr near,
                             unsigned long long flags) {
  if (getenv("STAND_IN_NO_MAPPING")) return CUDA_ERROR_NOT_SUPPORTED;
  *address = (CUdeviceptr)new_addresses(bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *page, size_t bytes, const CUmemAllocationProp *kind,
                     unsigned long long flags) {
  if (card_bytes_used + bytes > CARD_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
  card_bytes_used += bytes;
  *page = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle page) {
  card_bytes_used -= page;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *free_bytes = CARD_BYTES - card_bytes_used;
  *total_bytes = CARD_BYTES;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned flags) {
  *address = reserve(bytes + 1, PROT_READ | PROT_WRITE);
  add_range(&pinned, *address, bytes);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
  *found = (struct cudaPointerAttributes){.type = memory_type(address), .devicePointer = (void *)address};
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void *device_address, CUpointer_attribute which, CUdeviceptr address) {
  *(CUdeviceptr *)device_address = address;
  return memory_type((void *)address) == cudaMemoryTypeUnregistered ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (getenv("STAND_IN_MEMORY")) memmove(to, from, bytes);
  else if (on_device(from) && !on_device(to)) memset(to, 0, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  count(&stand_in_syncs);
  return cudaMemcpyAsync(to, from, bytes, kind, NULL);
}

// ---- Streams and events. All work is done as soon as it is queued.

static cudaError_t wait_for_device(void) {
  count(&stand_in_syncs);
  stand_in_synced_at = cpu_time();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device(); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

ANSWER(cudaError_t, cudaStreamCreateWithPriority, (cudaStream_t *answer, unsigned flags, int priority), new_handle())
ANSWER(cudaError_t, cudaEventCreateWithFlags, (cudaEvent_t *answer, unsigned flags), new_handle())
// Inductor's autotuner divides by it.
ANSWER(cudaError_t, cudaEventElapsedTime, (float *answer, cudaEvent_t start, cudaEvent_t end), 5)
ANSWER(cudaError_t, cudaStreamIsCapturing, (cudaStream_t stream, enum cudaStreamCaptureStatus *answer),
       cudaStreamCaptureStatusNone)
ANSWER(cudaError_t, cudaStreamGetCaptureInfo,
       (cudaStream_t stream, enum cudaStreamCaptureStatus *answer, unsigned long long *id, cudaGraph_t *graph,
        const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *node_count),
       cudaStreamCaptureStatusNone)

// ---- Kernels. A launch is checked against the card's limits, and counted.

static int launch(dim3 grid, dim3 block, size_t shared_bytes) {
  unsigned threads = block.x * block.y * block.z;
  int empty = !grid.x || !grid.y || !grid.z || !threads;
  if (empty || grid.y > MOST_GRID_YZ || grid.z > MOST_GRID_YZ || threads > MOST_THREADS ||
      shared_bytes > MOST_SHARED_BYTES) {
    fprintf(stderr, "an H100 cannot launch %u x %u x %u blocks of %u threads, with %zu bytes of shared memory\n",
            grid.x, grid.y, grid.z, threads, shared_bytes);
    abort();
  }
  count(&stand_in_launches);
  note_if_first(&stand_in_first_launch_at);
  return 0;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  return launch(grid, block, shared_bytes);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
  return launch(config->gridDim, config->blockDim, config->dynamicSmemBytes);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra) {
  return launch((dim3){grid_x, grid_y, grid_z}, (dim3){block_x, block_y, block_z}, shared_bytes);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **arguments, void **extra) {
  return launch((dim3){config->gridDimX, config->gridDimY, config->gridDimZ},
                (dim3){config->blockDimX, config->blockDimY, config->blockDimZ}, config->sharedMemBytes);
}

// nvcc turns kernel<<<...>>>() into a push, a pop and a launch.
static __thread cudaLaunchConfig_t pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed = (cudaLaunchConfig_t){grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, cudaStream_t *stream) {
  *grid = pushed.gridDim;
  *block = pushed.blockDim;
  *shared_bytes = pushed.dynamicSmemBytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return launch(grid, block, shared_bytes);
}

ANSWER(cudaError_t, __cudaGetKernel, (void **answer, const void *function), (void *)function)
ANSWER(cudaError_t, cudaFuncGetAttributes, (struct cudaFuncAttributes *answer, const void *kernel),
       ((struct cudaFuncAttributes){
           .maxThreadsPerBlock = MOST_THREADS, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90}))
ANSWER(cudaError_t, cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
       (int *answer, const void *kernel, int threads, size_t shared_bytes, unsigned flags), 2)
ANSWER(CUresult, cuModuleLoad, (CUmodule *answer, const char *path), new_handle())
ANSWER(CUresult, cuModuleLoadData, (CUmodule *answer, const void *image), new_handle())
ANSWER(CUresult, cuModuleGetFunction, (CUfunction *answer, CUmodule module, const char *name), new_handle())

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction kernel) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = MOST_THREADS;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

// ---- cuBLAS. A product counts as one launch, and its arguments are not read.

#define PRODUCT(name)                          \
  int name(void) {                             \
    count(&stand_in_launches);                 \
    note_if_first(&stand_in_first_product_at); \
    return 0;                                  \
  }

PRODUCT(cublasSgemm_v2)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasLtMatmul)
ANSWER(int, cublasCreate_v2, (void **answer), new_handle())
ANSWER(int, cublasLtCreate, (void **answer), new_handle())
ANSWER(int, cublasLtMatmulDescCreate, (void **answer), new_handle())
ANSWER(int, cublasLtMatmulPreferenceCreate, (void **answer), new_handle())
ANSWER(int, cublasLtMatrixLayoutCreate, (void **answer), new_handle())
ANSWER(int, cublasGetMathMode, (void *handle, int *answer), 0)
ANSWER(int, cublasLtMatmulAlgoGetHeuristic,
       (void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference, int wanted,
        void *algorithms, int *answer),
       1)
