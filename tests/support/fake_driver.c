// Stands in for libcuda and libcudart, under TVM's real CUDA runtime and the real cuda-bindings.
// Kernels do nothing, and each launch moves the clock by 2 microseconds.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long now;
static CUstream capturing;
static long captured;

static void* counter(long value) { return memcpy(malloc(sizeof value), &value, sizeof value); }
static int stamp(void* event) { return *(long*)event = now, 0; }
static int elapsed(float* ms, void* a, void* b) { return *ms = (*(long*)b - *(long*)a) * 2e-3f, 0; }

CUresult cuGetProcAddress(const char* name, void** found, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  char newer[200];
  snprintf(newer, sizeof newer, "%s_v2", name);
  *found = dlsym(RTLD_DEFAULT, newer) ?: dlsym(RTLD_DEFAULT, name);
  return 0;
}
CUresult cuDriverGetVersion(int* version) { return *version = 13000, 0; }
CUresult cuDeviceGetName(char* name, int size, CUdevice device) { return strcpy(name, "Fake GPU"), 0; }
CUresult cuGetErrorName(CUresult error, const char** name) { return *name = "fake error", 0; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return *module = counter(0), memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : 0;
}
CUresult cuModuleGetFunction(CUfunction* f, CUmodule m, const char* name) { return *f = (void*)m, 0; }
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** args, void** extra) {
  if (!capturing) return ++now, 0;
  return config->hStream == capturing ? (++captured, 0) : CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}
CUresult cuStreamCreate(CUstream* stream, unsigned flags) { return *stream = counter(0), 0; }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  if (getenv("FAKE_CAPTURE_FAILS")) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return capturing = stream, captured = 0, 0;
}
CUresult cuStreamEndCapture(CUstream s, CUgraph* graph) { return capturing = 0, *graph = counter(captured), 0; }
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) { return *count = *(long*)graph, 0; }
CUresult cuGraphInstantiate(CUgraphExec* e, CUgraph graph, unsigned long long flags) { return *e = (void*)graph, 0; }
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) { return now += *(long*)executable, 0; }
CUresult cuEventCreate(CUevent* event, unsigned flags) { return *event = counter(0), 0; }
CUresult cuEventRecord(CUevent event, CUstream stream) { return stamp(event); }
CUresult cuEventElapsedTime(float* ms, CUevent a, CUevent b) { return elapsed(ms, a, b); }
CUresult cuEventSynchronize(CUevent event) { return 0; }
CUresult cuEventDestroy(CUevent event) { return 0; }
CUresult cuStreamDestroy(CUstream stream) { return 0; }
CUresult cuGraphDestroy(CUgraph graph) { return 0; }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return 0; }
CUresult cuModuleUnload(CUmodule module) { return 0; }

int cudaGetDeviceCount(int* count) { return *count = 1, 0; }
int cudaGetDevice(int* device) { return *device = 0, 0; }
int cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr which, int device) {
  return *value = which == cudaDevAttrComputeCapabilityMajor ? 9 : which == cudaDevAttrL2CacheSize ? 1 << 16 : 0, 0;
}
int cudaGetDeviceProperties(struct cudaDeviceProp* p, int device) { return p->totalGlobalMem = 1L << 32, 0; }
int cudaMalloc(void** memory, size_t size) { return posix_memalign(memory, 256, size); }
int cudaFree(void* memory) { return free(memory), 0; }
int cudaMemcpyAsync(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cudaEventCreate(void** event) { return *event = counter(0), 0; }
int cudaEventRecord(void* event) { return stamp(event); }
int cudaEventElapsedTime(float* ms, void* a, void* b) { return elapsed(ms, a, b); }
