// Runs a kernel on the CPU, a warp at a time, and checks every access to memory.
#pragma once
#include "ptx.h"

struct Allocation {
  uint64_t start = 0, size = 0, read = 0, written = 0, read_early = 0;
  bool has_result = false;  // a kernel has written it since the host last did
  // If a test asks for that count, a flag for each byte that this launch has read, and has written.
  std::vector<bool> touched[2];
};
inline bool counts_touched_bytes = false;
using Memory = std::map<uint64_t, Allocation>;  // by start

struct Launch {
  const Kernel* kernel;
  std::array<unsigned, 3> grid, block;
  size_t dynamic_shared_bytes;
  std::vector<char> parameters;
  bool is_dependent = false;  // it may begin while earlier kernels still run
};

// Gives the number of warp instructions executed, or throws a Fault. `last_blocks`, unless it is 0,
// leaves out the blocks before those.
uint64_t Run(const Launch& launch, Memory& memory, uint64_t last_blocks);
