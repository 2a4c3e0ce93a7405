// Runs a CUDA block on the host, a fiber for each thread, and checks every memory access.
//
// The kernel is compiled with -fsanitize=thread but linked against the __tsan_* hooks below,
// so the compiler reports each load and store here with its address and width.
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <vector>

struct Index { unsigned x, y, z; };
struct Tensor { char* start; int64_t size, read, written; };

extern "C" {
Index threadIdx, blockIdx;
void run_kernel(const void* arguments);
extern char __start_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared[] __attribute__((weak, visibility("hidden")));
extern char __ehdr_start[] __attribute__((visibility("hidden")));
extern char _end[] __attribute__((visibility("hidden")));
}

namespace {
enum State { kReady, kAtShuffle, kAtBarrier, kDone };
constexpr int kStack = 1 << 17, kNobody = -1, kSeveral = -2;

struct Fiber {
  ucontext_t context;
  State state;
  uint64_t offered, received;
  int distance;
};

std::vector<Fiber> fibers;
std::vector<char> stacks;
std::vector<int> writer, reader;  // of each shared byte, since the last barrier
ucontext_t scheduler;
int current = kNobody;
const void* arguments;
Tensor* tensors;
int tensor_count;
const char* fault;

void Pause(State state) {
  fibers[current].state = state;
  swapcontext(&fibers[current].context, &scheduler);
}

void Fail(const char* why) {
  fault = why;
  Pause(kDone);
}

void CheckShared(size_t offset, size_t size, bool is_write) {
  for (size_t i = offset; i < offset + size; ++i) {
    if ((writer[i] != kNobody && writer[i] != current) ||
        (is_write && reader[i] != kNobody && reader[i] != current))
      Fail("race on shared memory");
    if (is_write) writer[i] = current;
    else reader[i] = reader[i] == kNobody || reader[i] == current ? current : kSeveral;
  }
}

void Access(char* at, size_t size, bool is_write) {
  if (current == kNobody) return;
  auto within = [&](char* start, char* stop) { return start <= at && at + size <= stop; };
  char* stack = &stacks[size_t(current) * kStack];
  if (within(stack, stack + kStack)) return;
  if (within(__start_shared, __stop_shared)) return CheckShared(at - __start_shared, size, is_write);
  if (!is_write && within(__ehdr_start, _end)) return;  // constants, and the thread's indices
  for (Tensor* t = tensors; t < tensors + tensor_count; ++t) {
    if (!within(t->start, t->start + t->size)) continue;
    if (uintptr_t(at) % size) Fail("misaligned access");
    (is_write ? t->written : t->read) += size;
    return;
  }
  Fail("access out of bounds");
}

void Start() {
  run_kernel(arguments);
  Pause(kDone);
}

// Takes one warp as far as it can go: to a barrier, or to its end.
void RunWarp(int first, int last, unsigned width) {
  for (bool shuffled = true; shuffled;) {
    shuffled = false;
    for (int i = first; i < last && !fault; ++i) {
      if (fibers[i].state != kReady) continue;
      threadIdx = {i % width, i / width, 0};
      swapcontext(&scheduler, &fibers[current = i].context);
      current = kNobody;
    }
    if (fault) return;
    for (int i = first; i < last; ++i) {
      if (fibers[i].state != kAtShuffle) continue;
      int other = i ^ fibers[i].distance;
      bool present = other < last && fibers[other].state == kAtShuffle;
      fibers[i].received = present ? fibers[other].offered : ~0ull;  // NaN
      shuffled = true;
    }
    for (int i = first; i < last && shuffled; ++i) {
      if (fibers[i].state == kAtBarrier) fault = "a warp is split between a shuffle and a barrier";
      if (fibers[i].state == kAtShuffle) fibers[i].state = kReady;
    }
  }
}

void RunBlock(unsigned width) {
  int threads = fibers.size();
  size_t shared = __stop_shared - __start_shared;
  if (shared) std::memset(__start_shared, 0xff, shared);  // NaN
  for (int i = 0; i < threads; ++i) {
    getcontext(&fibers[i].context);
    fibers[i].context.uc_stack = {&stacks[size_t(i) * kStack], 0, kStack};
    fibers[i].state = kReady;
    makecontext(&fibers[i].context, Start, 0);
  }
  for (int waiting = threads; waiting && !fault;) {
    writer.assign(shared, kNobody);
    reader.assign(shared, kNobody);
    for (int first = 0; first < threads; first += 32)
      RunWarp(first, first + 32 < threads ? first + 32 : threads, width);
    waiting = 0;
    for (Fiber& fiber : fibers)
      if (fiber.state == kAtBarrier) fiber.state = kReady, ++waiting;
    if (waiting && waiting < threads && !fault) fault = "only some threads reach a barrier";
  }
}
}  // namespace

extern "C" {
// Returns what went wrong, or null.
const char* launch(const void* args, Tensor* given, int count, int64_t first_block, int64_t blocks,
                   int width, int height) {
  arguments = args, tensors = given, tensor_count = count, fault = nullptr;
  if (width * height > 1024) return "more than 1024 threads in a block";
  fibers.resize(width * height);
  stacks.resize(fibers.size() * kStack);
  for (int64_t block = first_block; block < blocks && !fault; ++block) {
    blockIdx = {unsigned(block), 0, 0};
    RunBlock(width);
  }
  return fault;
}

void __syncthreads() { Pause(kAtBarrier); }

uint64_t exchange(uint64_t bits, unsigned mask, int distance) {
  if (!(mask >> current % 32 & 1)) Fail("a thread shuffles outside its mask");
  fibers[current].offered = bits, fibers[current].distance = distance;
  Pause(kAtShuffle);
  return fibers[current].received;
}

#define HOOKS(size)                                                \
  void __tsan_read##size(char* at) { Access(at, size, false); } \
  void __tsan_write##size(char* at) { Access(at, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(char* at, size_t size) { Access(at, size, false); }
void __tsan_write_range(char* at, size_t size) { Access(at, size, true); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
}
