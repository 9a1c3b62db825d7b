/* Stands in for the CUDA driver, the CUDA runtime, cuBLAS and cuDNN, and runs no kernel. See __init__.py.
 *
 * The DEVICE_* macros, given to the compiler, say which GPU it poses as, and whether its memory keeps values. Functions
 * declare only the arguments that they use, which the C calling conventions of x86-64 and AArch64 allow.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define VERSION 13000
#define CONTEXT_BYTES (400ul << 20) /* what a real process loses to its context and its loaded kernels */
#define ARENA_BYTES (1ul << 44)
#define PAGE_BYTES (2ul << 20)

#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type *out) { *out = (value); return 0; }
#define COUNTS(name, counter) int name() { counter++; return 0; }
#define HANDLE(name) GIVES(name, uintptr_t, next_handle += 16)

/* What Python reads. */
atomic_long standin_launches, standin_waits, standin_replays, standin_captures;

static atomic_uintptr_t next_handle = 0x1000;
static __thread int last_error, current_device;

static int fail(int error) { return last_error = error; }

static __thread void *capturing; /* the stream whose work goes into a graph */

static __thread int capture_has_failed;

static int fail_capture() {
  capture_has_failed = 1;
  return fail(cudaErrorStreamCaptureUnsupported);
}

static int wait_for_device() {
  standin_waits++;
  return capturing ? fail_capture() : 0;
}

/* The device */

static int attribute(int which) {
  switch (which) { /* the driver numbers them as the runtime does */
    case cudaDevAttrComputeCapabilityMajor: return DEVICE_MAJOR;
    case cudaDevAttrComputeCapabilityMinor: return DEVICE_MINOR;
    case cudaDevAttrMultiProcessorCount: return DEVICE_PROCESSORS;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return DEVICE_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return DEVICE_SHARED_BYTES + (DEVICE_MAJOR > 7) * 1024;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return DEVICE_MAJOR > 7 ? 2048 : 1024;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1500000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 40 << 20;
    default: return 0;
  }
}

int cudaDeviceGetAttribute(int *value, int which) { *value = attribute(which); return 0; }
int cuDeviceGetAttribute(int *value, int which) { return cudaDeviceGetAttribute(value, which); }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
  *properties = (struct cudaDeviceProp){
      .name = DEVICE_NAME,
      .totalGlobalMem = DEVICE_BYTES,
      .major = DEVICE_MAJOR,
      .minor = DEVICE_MINOR,
      .multiProcessorCount = DEVICE_PROCESSORS,
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .maxBlocksPerMultiProcessor = 32,
      .warpSize = attribute(cudaDevAttrWarpSize),
      .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
      .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
      .unifiedAddressing = 1,
  };
  return 0;
}

int cudaSetDevice(int device) { current_device = device; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -5; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0, *active = 1; return 0; }
int cudaGetLastError() { int error = last_error; last_error = 0; return error; }
int cudaPeekAtLastError() { return last_error; }
int cuGetErrorString(int error, const char **text) { *text = "refused by the stand-in driver"; return 0; }
GIVES(cudaGetDeviceCount, int, 1) GIVES(cudaGetDevice, int, current_device) GIVES(cuDeviceGet, int, 0)
GIVES(cudaDriverGetVersion, int, VERSION) GIVES(cudaRuntimeGetVersion, int, VERSION)
GIVES(cuDriverGetVersion, int, VERSION) GIVES(cuCtxGetDevice, int, 0)
GIVES(cuCtxGetCurrent, uintptr_t, 1) GIVES(cuDevicePrimaryCtxRetain, uintptr_t, 1) GIVES(cuCtxGetLimit, size_t, 0)
SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)

/* PyTorch asks for many functions that it never calls here. Calling one of those is an error, not a crash. */
static int unsupported() { return cudaErrorNotSupported; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *found) {
  *function = dlsym(RTLD_DEFAULT, name) ?: unsupported;
  if (found) *found = cudaDriverEntryPointSuccess;
  return 0;
}

/* Memory. Device memory is addresses only: as on a GPU, the host faults if it touches them. */

static char *device_arena, *host_arena;
static atomic_size_t device_top, host_top, device_used = CONTEXT_BYTES;
static size_t *allocation_bytes; /* by page of the device's arena */

static void *reserve(size_t bytes, int access) {
  return mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static size_t in_pages(size_t bytes) { return (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }
static int is_within(const char *arena, const char *address) { return address >= arena && address < arena + ARENA_BYTES; }

__attribute__((constructor)) static void make_arenas() {
  device_arena = (char *)in_pages((size_t)reserve(ARENA_BYTES + PAGE_BYTES, PROT_NONE));
  host_arena = reserve(ARENA_BYTES, PROT_NONE);
  allocation_bytes = reserve(ARENA_BYTES / PAGE_BYTES * sizeof(size_t), PROT_READ | PROT_WRITE);
}

/* A handle to physical memory is its size. */
int cuMemCreate(size_t *handle, size_t bytes) {
  if (device_used + bytes > DEVICE_BYTES) return cudaErrorMemoryAllocation;
  device_used += *handle = bytes;
  return 0;
}

int cuMemRelease(size_t handle) { device_used -= handle; return 0; }

int cuMemAddressReserve(char **address, size_t bytes) {
  *address = device_arena + atomic_fetch_add(&device_top, in_pages(bytes));
  return 0;
}

int cudaMalloc(char **address, size_t bytes) {
  size_t handle;
  if (cuMemCreate(&handle, in_pages(bytes))) return fail(cudaErrorMemoryAllocation);
  cuMemAddressReserve(address, bytes);
  allocation_bytes[(*address - device_arena) / PAGE_BYTES] = handle;
  if (DEVICE_KEEPS_VALUES) {
    mprotect(*address, handle, PROT_READ | PROT_WRITE);
    memset(*address, 0xff, handle); /* a NaN in every format */
  }
  return 0;
}

int cudaFree(char *address) {
  standin_waits += address != NULL;
  return address ? cuMemRelease(allocation_bytes[(address - device_arena) / PAGE_BYTES]) : 0;
}

int cudaHostAlloc(char **address, size_t bytes) {
  *address = host_arena + atomic_fetch_add(&host_top, in_pages(bytes));
  return mprotect(*address, in_pages(bytes), PROT_READ | PROT_WRITE) ? fail(cudaErrorMemoryAllocation) : 0;
}

int cudaMemGetInfo(size_t *unused, size_t *total) { *unused = DEVICE_BYTES - device_used, *total = DEVICE_BYTES; return 0; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, char *address) {
  *attributes = (struct cudaPointerAttributes){.devicePointer = address, .type = cudaMemoryTypeUnregistered};
  if (is_within(device_arena, address)) attributes->type = cudaMemoryTypeDevice;
  if (is_within(host_arena, address)) attributes->type = cudaMemoryTypeHost;
  return 0;
}

/* How Triton refuses a tensor that is on the host. */
int cuPointerGetAttribute(char **on_device, int which, char *address) {
  *on_device = address;
  return is_within(device_arena, address) || is_within(host_arena, address) ? 0 : cudaErrorInvalidValue;
}

/* Whatever is read back is zero, unless the memory keeps values. */
int cudaMemcpyAsync(char *to, const char *from, size_t bytes) {
  if (capturing && !(is_within(device_arena, to) && is_within(device_arena, from))) return fail_capture();
  if (DEVICE_KEEPS_VALUES) memmove(to, from, bytes);
  else if (!is_within(device_arena, to)) memset(to, 0, bytes);
  standin_launches++;
  return 0;
}

int cudaMemcpy(char *to, const char *from, size_t bytes) { return wait_for_device() ?: cudaMemcpyAsync(to, from, bytes); }
GIVES(cuMemGetAllocationGranularity, size_t, PAGE_BYTES) GIVES(cudaGetSymbolAddress, char *, device_arena)
SUCCEEDS(cuMemMap) SUCCEEDS(cuMemUnmap) SUCCEEDS(cuMemSetAccess) SUCCEEDS(cuMemAddressFree) SUCCEEDS(cudaFreeHost)
COUNTS(cudaMemset, standin_launches) COUNTS(cudaMemsetAsync, standin_launches)

/* Streams and events. All work is done as soon as it is given. */

HANDLE(cudaStreamCreate) HANDLE(cudaStreamCreateWithPriority) HANDLE(cudaEventCreate) HANDLE(cudaEventCreateWithFlags)
int cudaStreamSynchronize() { return wait_for_device(); }
int cudaDeviceSynchronize() { return wait_for_device(); }
int cudaEventSynchronize() { return wait_for_device(); }
GIVES(cudaEventElapsedTime, float, 50) /* milliseconds; long, so that autotuners don't repeat a kernel many times */
SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventRecordWithFlags) SUCCEEDS(cudaEventQuery) SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

/* Graphs. A capture refuses a wait, as a GPU does, and a copy from the host, whose memory a replay would find changed. */

int cudaStreamBeginCapture(void *stream) { capturing = stream, capture_has_failed = 0; standin_captures++; return 0; }

int cudaStreamEndCapture(void *stream, uintptr_t *graph) {
  capturing = NULL;
  *graph = capture_has_failed ? 0 : (next_handle += 16);
  return capture_has_failed ? fail(cudaErrorStreamCaptureInvalidated) : 0;
}

int cudaStreamIsCapturing(void *stream, int *status) { *status = capturing && stream == capturing; return 0; }

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id) {
  if (id) *id = standin_captures;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = 1; return 0; }
HANDLE(cudaGraphInstantiateWithFlags) HANDLE(cudaGraphInstantiate) COUNTS(cudaGraphLaunch, standin_replays)
SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy)

/* Kernels. A launch is refused for its shape, as a GPU would refuse it. */

typedef struct { unsigned x, y, z; } Extent;

static int launch(Extent grid, Extent block, size_t shared_bytes) {
  size_t threads = (size_t)block.x * block.y * block.z;
  int grid_fits = grid.x && grid.y && grid.z && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535;
  if (!grid_fits || !threads || threads > 1024 || shared_bytes > DEVICE_SHARED_BYTES)
    return fail(cudaErrorInvalidConfiguration);
  standin_launches++;
  return 0;
}

typedef struct { Extent grid, block; size_t shared_bytes; void *stream; } Launch;
static __thread Launch pending;

int __cudaPushCallConfiguration(Extent grid, Extent block, size_t shared_bytes, void *stream) {
  pending = (Launch){grid, block, shared_bytes, stream};
  return 0;
}

int __cudaPopCallConfiguration(Extent *grid, Extent *block, size_t *shared_bytes, void **stream) {
  *grid = pending.grid, *block = pending.block, *shared_bytes = pending.shared_bytes, *stream = pending.stream;
  return 0;
}

int cudaLaunchKernel(void *kernel, Extent grid, Extent block, void **arguments, size_t shared_bytes) {
  return launch(grid, block, shared_bytes);
}

int __cudaLaunchKernel(void *kernel, Extent grid, Extent block, void **arguments, size_t shared_bytes) {
  return launch(grid, block, shared_bytes);
}

int cudaLaunchKernelExC(const Launch *given) { return launch(given->grid, given->block, given->shared_bytes); }
int cuLaunchKernelEx(const Launch *given) { return launch(given->grid, given->block, (unsigned)given->shared_bytes); }

int cuLaunchKernel(void *kernel, unsigned x, unsigned y, unsigned z, unsigned bx, unsigned by, unsigned bz, unsigned shared) {
  return launch((Extent){x, y, z}, (Extent){bx, by, bz}, shared);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  int version = 10 * DEVICE_MAJOR + DEVICE_MINOR;
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
  return 0;
}

int cuFuncGetAttribute(int *value, int which) {
  enum { MOST_THREADS = 0, REGISTERS = 4 };
  *value = which == MOST_THREADS ? 1024 : which == REGISTERS ? 32 : 0;
  return 0;
}

HANDLE(__cudaGetKernel) HANDLE(cuModuleLoad) HANDLE(cuModuleLoadData) HANDLE(cuModuleLoadDataEx)
HANDLE(cuModuleGetFunction) HANDLE(cuLinkCreate_v2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2) GIVES(cuOccupancyMaxActiveClusters, int, 2)
SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuTensorMapEncodeTiled) SUCCEEDS(cuLinkAddData_v2) SUCCEEDS(cuLinkComplete)
COUNTS(cuLaunchCooperativeKernel, standin_launches)

/* cuBLAS, which would look for a real driver. PyTorch's checks before it are real, and its own are not made. */

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}

int cublasGetMathMode(void *handle, int *mode) { *mode = 0; return 0; }
int cublasGetPointerMode_v2(void *handle, int *mode) { *mode = 0; return 0; }
HANDLE(cublasCreate_v2) HANDLE(cublasLtMatmulDescCreate) HANDLE(cublasLtMatmulPreferenceCreate)
HANDLE(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSetStream_v2) SUCCEEDS(cublasSetWorkspace_v2) SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2) SUCCEEDS(cublasLtMatmulDescDestroy) SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy) SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy) SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
COUNTS(cublasLtMatmul, standin_launches) COUNTS(cublasGemmEx, standin_launches)
COUNTS(cublasGemmStridedBatchedEx, standin_launches) COUNTS(cublasSgemm_v2, standin_launches)
COUNTS(cublasSgemmEx, standin_launches) COUNTS(cublasSgemmStridedBatched, standin_launches)
COUNTS(cublasStrsm_v2, standin_launches) COUNTS(cublasStrsmBatched, standin_launches)
COUNTS(cublasSgemv_v2, standin_launches) COUNTS(cublasSdot_v2, standin_launches) COUNTS(cublasDotEx, standin_launches)

/* cuDNN, likewise: it offers one engine, with no notes and no workspace, for any graph. */

int cudnnBackendCreateDescriptor(int kind, uintptr_t *descriptor) { *descriptor = next_handle += 16; return 0; }

int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t wanted, int64_t *found, void *values) {
  enum { INT64 = 3, DESCRIPTOR = 15, INT32 = 23 };
  if (found) *found = type == DESCRIPTOR || type == INT64;
  if (values && wanted && type == INT64) *(int64_t *)values = 0;
  if (values && wanted && type == INT32) *(int32_t *)values = 0;
  return 0;
}

HANDLE(cudnnCreate) SUCCEEDS(cudnnDestroy) SUCCEEDS(cudnnSetStream) SUCCEEDS(cudnnBackendSetAttribute)
SUCCEEDS(cudnnBackendFinalize) SUCCEEDS(cudnnBackendDestroyDescriptor) COUNTS(cudnnBackendExecute, standin_launches)
int cudnnGetStream(void *handle, void **stream) { *stream = NULL; return 0; }
