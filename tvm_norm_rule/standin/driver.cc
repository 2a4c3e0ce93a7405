// As much of libcuda, libcudart and NVML as TVM's runtime and the profiler call.
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "machine.h"

namespace {
struct Module { std::map<std::string, Kernel> kernels; };
using Graph = std::vector<Launch>;

constexpr int kCacheBytes = 1 << 16;
constexpr size_t kMemoryBytes = size_t(1) << 33;
// An H100's.
constexpr size_t kMostSharedBytes = 227 << 10, kRegistersInFile = 16384;
// Larger allocations are left untouched, so that they take no memory until they are used.
constexpr size_t kPoisonedBytes = 1 << 26;

// Never destroyed, as TVM frees tensors while the process exits.
Memory& memory = *new Memory;
std::string& fault = *new std::string;  // as on a GPU, every later call fails with it
std::map<const void*, size_t> shared_limits;
uint64_t last_blocks, launches, dependent_launches, graph_launches, allocations, bytes_touched;
// Counts work, so that whoever sizes a loop by it ends soon. It says nothing about a GPU.
double ticks;
CUstream capturing;
Graph captured;

CUresult Status() { return fault.empty() ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS; }

void Log(const char* what, size_t amount) {
  const char* path = getenv("STANDIN_LOG");
  if (FILE* file = path ? fopen(path, "a") : nullptr)
    fprintf(file, "%s %zu\n", what, amount), fclose(file);
}

void CountTouchedBytes() {
  for (auto& [start, each] : memory)
    for (std::vector<bool>& flags : each.touched)
      bytes_touched += std::count(flags.begin(), flags.end(), true), flags.clear();
}

void Execute(const Launch& launch) {
  try {
    if (fault.empty()) ticks += 2e-3 + 1e-3 * Run(launch, memory, last_blocks), ++launches;
    dependent_launches += launch.is_dependent;
    if (counts_touched_bytes) CountTouchedBytes();
  } catch (const Fault& error) {
    fault = error.what() + (" in " + launch.kernel->name);
  }
}

// The size of each table, by its address.
std::map<uint64_t, uint64_t> TablesOf(const Module& module) {
  std::map<uint64_t, uint64_t> sizes;
  for (auto& [name, kernel] : module.kernels)
    for (auto& table : kernel.tables) sizes[uint64_t(table->data())] = table->size();
  return sizes;
}

template <class Handle, class T> CUresult Give(Handle* handle, T value) {
  *handle = reinterpret_cast<Handle>(new T(std::move(value)));
  return Status();
}
template <class T> T& As(const void* handle) { return *static_cast<T*>(const_cast<void*>(handle)); }

// Why a driver would not launch it, if it would not.
CUresult Refusal(const CUlaunchConfig& c, CUfunction function) {
  const Kernel& kernel = As<Kernel>(function);
  size_t threads = size_t(c.blockDimX) * c.blockDimY * c.blockDimZ;
  bool has_block = threads && threads <= size_t(std::min(kernel.most_threads, 1024)) && c.blockDimZ <= 64;
  bool has_grid = c.gridDimX && c.gridDimY && c.gridDimZ && !(c.gridDimX >> 31) &&
                  c.gridDimY <= 65535 && c.gridDimZ <= 65535;
  // Unless more was asked for, static and dynamic memory share the 48 KB.
  bool was_raised = shared_limits.count(function);
  size_t dynamic = was_raised ? shared_limits[function] : kDynamicShared - kernel.shared_bytes;
  if (!has_block || !has_grid || c.sharedMemBytes > dynamic) return CUDA_ERROR_INVALID_VALUE;

  // A warp takes its registers in eights, from one of four files.
  size_t warps_in_file = (threads + 4 * kWarp - 1) / (4 * kWarp);
  size_t registers = (kernel.machine_registers + 7) / 8 * 8 * kWarp * warps_in_file;
  return registers > kRegistersInFile ? CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES : CUDA_SUCCESS;
}

template <class T> CUresult Drop(void* handle) { return delete static_cast<T*>(handle), Status(); }
const char* Explain(int error) { return error == Status() ? fault.c_str() : "refused by the stand-in"; }
}  // namespace

extern "C" {
// For tests.
const char* standin_take_fault() { return strdup(std::exchange(fault, "").c_str()); }
uint64_t standin_launches() { return launches; }
uint64_t standin_bytes(uint64_t start, bool written) {
  return !memory.count(start) ? 0 : written ? memory[start].written : memory[start].read;
}
uint64_t standin_bytes_moved() {
  uint64_t moved = 0;
  for (auto& [start, each] : memory) moved += each.read + each.written;
  return moved;
}
// The bytes that each launch has read or written since the last call, each once.
uint64_t standin_take_bytes_touched(bool counts_on) {
  counts_touched_bytes = counts_on;
  return std::exchange(bytes_touched, 0);
}
uint64_t standin_bytes_held() {
  uint64_t held = 0;
  for (auto& [start, each] : memory) held += each.size;
  return held;
}
uint64_t standin_allocations() { return allocations; }
uint64_t standin_graph_launches() { return graph_launches; }
uint64_t standin_dependent_launches() { return dependent_launches; }
uint64_t standin_bytes_read_early(uint64_t start) { return memory.count(start) ? memory[start].read_early : 0; }
void standin_run_only_last(uint64_t blocks) { last_blocks = blocks; }

CUresult cuGetProcAddress(const char* name, void** found, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *found = dlsym(self, (name + std::string("_v2")).c_str()) ?: dlsym(self, name);
  return CUDA_SUCCESS;
}
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
// NVRTC asks for it, to use the driver's cache.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDriverGetVersion(int* version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return snprintf(name, size, "%s", getenv("STANDIN_NAME") ?: "Stand-in for a GPU"), CUDA_SUCCESS;
}
CUresult cuDeviceGetPCIBusId(char* id, int, CUdevice) { return strcpy(id, "0:0:0.0"), CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult e, const char** text) { return *text = Explain(e), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult e, const char** text) { return cuGetErrorName(e, text); }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  std::string ptx = PtxInCubin(static_cast<const char*>(image));
  if (!ptx.empty()) {
    Module loaded{ReadPtx(ptx)};
    auto registers = RegistersInCubin(static_cast<const char*>(image));
    for (auto& [name, kernel] : loaded.kernels) kernel.machine_registers = registers[name];
    for (auto& [start, size] : TablesOf(loaded)) memory[start] = {start, size};
    return Give(module, std::move(loaded));
  }
  fputs("The stand-in needs a cubin that was compiled with -lineinfo.\n", stderr);
  return CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleUnload(CUmodule module) {
  for (auto& [start, size] : TablesOf(As<Module>(module))) memory.erase(start);
  return Drop<Module>(module);
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  auto& kernels = As<Module>(module).kernels;
  if (!kernels.count(name)) return CUDA_ERROR_NOT_FOUND;
  *function = reinterpret_cast<CUfunction>(&kernels[name]);
  return shared_limits.erase(*function), Status();
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return Status();
  if (value + As<Kernel>(function).shared_bytes > kMostSharedBytes) return CUDA_ERROR_INVALID_VALUE;
  return shared_limits[function] = value, Status();
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void**) {
  const Kernel& kernel = As<Kernel>(function);
  if (CUresult refusal = Refusal(*c, function)) return refusal;
  Launch launch{&kernel, {c->gridDimX, c->gridDimY, c->gridDimZ},
                {c->blockDimX, c->blockDimY, c->blockDimZ}, c->sharedMemBytes,
                std::vector<char>(kernel.parameter_bytes)};
  for (auto [offset, size] : kernel.parameters) memcpy(&launch.parameters[offset], *arguments++, size);
  for (const CUlaunchAttribute* a = c->attrs; a < c->attrs + c->numAttrs; ++a)
    if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      launch.is_dependent = a->value.programmaticStreamSerializationAllowed;
  CUresult before = Status();  // a fault shows in the next call, not in the launch
  if (capturing && c->hStream == capturing) captured.push_back(launch);
  else Execute(launch);
  return before;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return Give(stream, 0); }
CUresult cuStreamDestroy(CUstream stream) { return Drop<int>(stream); }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  if (getenv("STANDIN_CAPTURE_FAILS")) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return capturing = stream, Status();
}
CUresult cuStreamEndCapture(CUstream, CUgraph* graph) {
  return capturing = nullptr, Give(graph, std::exchange(captured, {}));
}
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode*, size_t* count) {
  return *count = As<Graph>(graph).size(), Status();
}
CUresult cuGraphInstantiate(CUgraphExec* copy, CUgraph graph, unsigned long long) {
  return Give(copy, As<Graph>(graph));
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream) {
  CUresult before = Status();
  Log("graph", As<Graph>(graph).size()), ++graph_launches;
  for (const Launch& launch : As<Graph>(graph)) Execute(launch);
  return before;
}
CUresult cuGraphDestroy(CUgraph graph) { return Drop<Graph>(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return Drop<Graph>(graph); }
CUresult cuEventCreate(CUevent* event, unsigned) { return Give(event, 0.0); }
CUresult cuEventDestroy(CUevent event) { return Drop<double>(event); }
CUresult cuEventRecord(CUevent event, CUstream) { return As<double>(event) = ticks, Status(); }
CUresult cuEventSynchronize(CUevent) { return Status(); }
CUresult cuEventElapsedTime(float* elapsed, CUevent a, CUevent b) {
  return *elapsed = As<double>(b) - As<double>(a), Status();
}

int cudaGetDeviceCount(int* count) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = !visible || *visible;
  return *count ? cudaSuccess : cudaErrorNoDevice;
}
int cudaGetDevice(int* device) { return *device = 0; }
int cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }
int cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  static const std::map<cudaDeviceAttr, int> values = {
      {cudaDevAttrComputeCapabilityMajor, 9}, {cudaDevAttrL2CacheSize, kCacheBytes},
      {cudaDevAttrMaxThreadsPerBlock, 1024},  {cudaDevAttrWarpSize, kWarp},
      {cudaDevAttrMultiProcessorCount, 1},    {cudaDevAttrMaxSharedMemoryPerBlock, kDynamicShared}};
  return *value = values.count(which) ? values.at(which) : 0, cudaSuccess;
}
int cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  return properties->totalGlobalMem = kMemoryBytes, cudaSuccess;
}
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = kMemoryBytes, cudaSuccess; }
int cudaMalloc(void** pointer, size_t size) {
  if (!size || Status()) return *pointer = nullptr, Status();
  // With a gap behind it, so that an overrun does not land in the next allocation.
  if (posix_memalign(pointer, 256, size + 4096)) return cudaErrorMemoryAllocation;
  if (size <= kPoisonedBytes) memset(*pointer, 255, size);
  memory[uint64_t(*pointer)] = {uint64_t(*pointer), size};
  return ++allocations, cudaSuccess;
}
// It succeeds after a fault too, as TVM frees in destructors, where an error ends the process.
int cudaFree(void* pointer) { return memory.erase(uint64_t(pointer)), free(pointer), cudaSuccess; }
int cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, CUstream stream) {
  if (capturing && stream == capturing) return cudaErrorStreamCaptureUnsupported;
  if (kind == cudaMemcpyDeviceToDevice) Log("copy", size);
  if (kind == cudaMemcpyHostToDevice && memory.count(uint64_t(to))) memory[uint64_t(to)].has_result = false;
  return memcpy(to, from, size), Status();
}
int cudaStreamSynchronize(CUstream stream) {
  return capturing && stream == capturing ? int(cudaErrorStreamCaptureUnsupported) : Status();
}
int cudaStreamCreate(CUstream* stream) { return cuStreamCreate(stream, 0); }
int cudaStreamDestroy(CUstream stream) { return cuStreamDestroy(stream); }
int cudaMallocHost(void** pointer, size_t size) { return *pointer = aligned_alloc(256, size / 256 * 256 + 256), Status(); }
int cudaFreeHost(void* pointer) { return free(pointer), Status(); }
int cudaStreamCreateWithFlags(CUstream* stream, unsigned) { return cudaStreamCreate(stream); }
int cudaStreamWaitEvent(CUstream, CUevent, unsigned) { return Status(); }
int cudaStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) { return cuStreamBeginCapture(stream, mode); }
int cudaStreamEndCapture(CUstream stream, CUgraph* graph) { return cuStreamEndCapture(stream, graph); }
int cudaGraphInstantiate(CUgraphExec* copy, CUgraph graph) { return cuGraphInstantiate(copy, graph, 0); }
int cudaGraphLaunch(CUgraphExec graph, CUstream stream) { return cuGraphLaunch(graph, stream); }
int cudaGraphDestroy(CUgraph graph) { return cuGraphDestroy(graph); }
int cudaGraphExecDestroy(CUgraphExec graph) { return cuGraphExecDestroy(graph); }
int cudaGetLastError() { return Status(); }
int cudaPeekAtLastError() { return Status(); }
const char* cudaGetErrorString(int error) { return Explain(error); }
const char* cudaGetErrorName(int error) { return Explain(error); }
int cudaEventCreate(CUevent* event) { return cuEventCreate(event, 0); }
int cudaEventDestroy(CUevent event) { return cuEventDestroy(event); }
int cudaEventRecord(CUevent event, CUstream stream) { return cuEventRecord(event, stream); }
int cudaEventSynchronize(CUevent event) { return cuEventSynchronize(event); }
int cudaEventElapsedTime(float* t, CUevent a, CUevent b) { return cuEventElapsedTime(t, a, b); }

int nvmlInit_v2() { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) { return *device = &ticks, 0; }
int nvmlDeviceGetClockInfo(void*, int clock, unsigned* mhz) { return *mhz = clock, 0; }
int nvmlDeviceGetMaxClockInfo(void*, int clock, unsigned* mhz) { return *mhz = 10 * clock, 0; }
}
