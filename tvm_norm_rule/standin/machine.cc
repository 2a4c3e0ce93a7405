#include "machine.h"

#include <algorithm>
#include <cstring>
#include <utility>

using std::string;

namespace {
enum Space { kGlobal, kShared, kLocal, kParameter, kGeneric };
// A generic address carries its space above the bits that the host uses.
constexpr int kSpaceShift = 56, kTile = 16;

// Lanes that stand at one instruction. The lowest go first, so that branches join again.
enum State { kReady, kWaitsForWarp, kAtBarrier };
struct Group { size_t at; Mask lanes; State state; };
// To shared memory. It lands only once its thread waits for it.
struct Copy { Register to, from; Mask lanes; };
struct Warp {
  std::vector<Register> registers;
  std::vector<Group> groups;
  int first_thread;
  Mask early;  // the lanes that have yet to wait for earlier kernels
  std::vector<Copy> copies;
};

struct Step {
  enum { kPlain, kWarpWide, kBranch, kBarrier, kExit } kind = kPlain;
  Arithmetic run;
  int guard = -1;
  bool negated = false;
  size_t target = 0;
};

Space SpaceOf(const Instruction& i) {
  if (i.has("shared") || i.has("shared::cta")) return kShared;
  return i.has("global") ? kGlobal : i.has("local") ? kLocal : i.has("param") ? kParameter : kGeneric;
}

template <class F> void EachLane(Mask mask, F f) {
  if (!~mask) for (int l = 0; l < kWarp; ++l) f(l);
  else for (; mask; mask &= mask - 1) f(__builtin_ctz(mask));
}

class Block {
 public:
  Block(const Launch& launch, Memory& memory)
      : launch_(launch), kernel_(*launch.kernel), memory_(memory),
        threads_(launch.block[0] * launch.block[1] * launch.block[2]),
        shared_(kDynamicShared + launch.dynamic_shared_bytes), writer_(shared_.size(), -1),
        local_(threads_ * kernel_.local_bytes), warps_((threads_ + kWarp - 1) / kWarp) {
    for (const Instruction& instruction : kernel_.code) steps_.push_back(StepOf(instruction));
    for (Warp& warp : warps_) {
      warp.first_thread = (&warp - warps_.data()) * kWarp;
      warp.registers.resize(kernel_.registers.size());
      for (auto [index, value] : kernel_.constants) warp.registers[index].fill(value);
      SetIndex(warp, "%tid", launch.block, [&](int l) { return warp.first_thread + l; });
      SetIndex(warp, "%laneid", {kWarp, 1, 1}, [](int l) { return l; });
      for (int axis = 0; axis < 3; ++axis) {
        Set(warp, string("%ntid.") + "xyz"[axis], [&](int) { return launch.block[axis]; });
        Set(warp, string("%nctaid.") + "xyz"[axis], [&](int) { return launch.grid[axis]; });
      }
    }
  }

  void Run(uint64_t index) {
    // NaN, for whoever reads what was never written.
    memset(shared_.data(), 255, kernel_.shared_bytes);
    memset(shared_.data() + kDynamicShared, 255, launch_.dynamic_shared_bytes);
    for (Warp& warp : warps_) {
      SetIndex(warp, "%ctaid", launch_.grid, [&](int) { return index; });
      int lanes = std::min(threads_ - warp.first_thread, kWarp);
      warp.groups = {{0, ~Mask(0) >> (kWarp - lanes), kReady}};
      warp.early = launch_.is_dependent ? warp.groups[0].lanes : 0;
      warp.copies.clear();
    }
    for (int waiting = threads_; waiting;) {
      waiting = 0;
      for (Warp& warp : warps_) {
        RunWarp(*(warp_ = &warp));
        for (Group& group : warp.groups)
          group.state = kReady, waiting += __builtin_popcount(group.lanes);
      }
      if (waiting && waiting < threads_) throw Fault("only some threads reach a barrier");
      CheckRaces();
    }
    if (launch_.is_dependent && !std::exchange(has_waited_, false))
      throw Fault("a block of a dependent launch ends without a wait");
  }

  uint64_t executed = 0;

 private:
  template <class F> void Set(Warp& warp, const string& name, F value) {
    auto found = kernel_.registers.find(name);
    if (found == kernel_.registers.end()) return;
    EachLane(~0u, [&](int l) { warp.registers[found->second][l] = value(l); });
  }

  template <class F> void SetIndex(Warp& warp, string name, std::array<unsigned, 3> size, F flat) {
    Set(warp, name, flat);
    Set(warp, name + ".x", [&](int l) { return flat(l) % size[0]; });
    Set(warp, name + ".y", [&](int l) { return flat(l) / size[0] % size[1]; });
    Set(warp, name + ".z", [&](int l) { return flat(l) / size[0] / size[1]; });
  }

  // Takes a warp as far as it can go: to a barrier, or to its end.
  void RunWarp(Warp& warp) {
    auto& groups = warp.groups;
    auto park = [&](size_t at, Mask lanes, State state) {
      for (Group& g : groups) if (g.at == at && g.state == state) g.lanes |= std::exchange(lanes, 0);
      if (lanes) groups.push_back({at, lanes, state});
    };
    while (!groups.empty()) {
      auto next = std::min_element(groups.begin(), groups.end(), [](Group a, Group b) {
        return std::pair(a.state, a.at) < std::pair(b.state, b.at);
      });
      auto [at, lanes, state] = *next;
      if (state == kAtBarrier) return;
      groups.erase(next);
      for (bool stays = true; stays; state = kReady) {
        const Step& step = steps_.at(at);
        if (step.kind == Step::kWarpWide && state == kReady && !groups.empty()) {
          park(at, lanes, kWaitsForWarp);
          break;
        }
        Mask on = step.guard < 0 ? lanes : 0;
        if (step.guard >= 0) {
          const Register& guard = warp.registers[step.guard];
          for (int l = 0; l < kWarp; ++l) on |= Mask((guard[l] & 1) != step.negated) << l;
          on &= lanes;
        }
        ++executed, ++at;
        if (step.run && on) step.run(warp.registers.data(), on);
        if (step.kind == Step::kBranch) park(step.target, on, kReady);
        if (step.kind == Step::kBarrier) park(at, on, kAtBarrier);
        if (!step.run) lanes &= ~on;
        stays = lanes && groups.empty();
        if (!stays) park(at, lanes, kReady);
      }
    }
  }

  struct Touch { Register addresses; size_t size; Mask lanes; int first_thread; bool is_volatile; };

  // Between two barriers, a shared byte that one thread writes is no other thread's to touch.
  // TVM's own reductions rely on a warp's lockstep, and mark those accesses volatile.
  void CheckRaces() {
    auto each_byte = [](const std::vector<Touch>& touches, auto f) {
      for (const Touch& t : touches)
        EachLane(t.lanes, [&](int l) {
          for (size_t k = 0; k < t.size; ++k) f(t.addresses[l] + k, t.first_thread + l, t.is_volatile);
        });
    };
    auto check = [&](int at, int thread, bool is_volatile) {
      int group = is_volatile ? kWarp : 1;
      if (writer_[at] >= 0 && writer_[at] / group != thread / group && !getenv("STANDIN_ALLOWS_RACES"))
        throw Fault("race on shared memory");
    };
    each_byte(writes_, [&](int at, int thread, bool v) { check(at, thread, v), writer_[at] = thread; });
    if (!writes_.empty()) each_byte(reads_, check);
    each_byte(writes_, [&](int at, int, bool) { writer_[at] = -1; });
    reads_.clear(), writes_.clear();
  }

  // Checks one access of a warp, and gives where each lane's bytes are.
  Register Locate(Space space, const Register& addresses, int64_t offset, size_t size, Mask lanes,
                  bool is_write, bool is_volatile = false) {
    int first = __builtin_ctz(lanes);
    uint64_t used = space == kGlobal ? ~uint64_t(0) : ~uint32_t(0), start = 0, bytes = 0;
    if (space == kGeneric) {
      space = Space(addresses[first] >> kSpaceShift);
      used = (uint64_t(1) << kSpaceShift) - 1;
    }
    Register at;
    for (int l = 0; l < kWarp; ++l) at[l] = (addresses[l] + offset) & used;
    const char* base = nullptr;
    Allocation* allocation = nullptr;
    if (space == kGlobal) {
      if (auto after = memory_.upper_bound(at[first]); after != memory_.begin())
        allocation = &std::prev(after)->second, start = allocation->start, bytes = allocation->size;
      // nvcc turns `c ? a[i] : b[i]` into one load, whose lanes are then in different tensors.
      Mask elsewhere = 0;
      for (int l = 0; l < kWarp; ++l) elsewhere |= Mask(at[l] - start >= bytes) << l;
      elsewhere &= lanes;
      if (elsewhere && !(elsewhere >> first & 1)) {
        Locate(space, at, 0, size, elsewhere, is_write);
        lanes &= ~elsewhere;
      }
    } else if (space == kShared) {
      bool is_dynamic = at[first] >= kDynamicShared;
      base = shared_.data(), start = is_dynamic ? kDynamicShared : 0;
      bytes = is_dynamic ? launch_.dynamic_shared_bytes : kernel_.shared_bytes;
      (is_write ? writes_ : reads_).push_back({at, size, lanes, warp_->first_thread, is_volatile});
    } else if (space == kLocal) {
      base = &local_[warp_->first_thread * kernel_.local_bytes], bytes = kernel_.local_bytes;
    } else {
      base = launch_.parameters.data(), bytes = kernel_.parameter_bytes;
    }
    uint64_t misaligned = 0, outside = bytes < size, stride = space == kLocal ? bytes : 0;
    for (uint64_t l = 0; l < kWarp; ++l) {
      uint64_t on = -(uint64_t(lanes) >> l & 1);
      misaligned |= at[l] & (size - 1) & on, outside |= (at[l] - start > bytes - size) & on;
      at[l] += uint64_t(base) + l * stride;
    }
    if (misaligned) throw Fault("misaligned access");
    if (outside) throw Fault("access out of bounds");
    if (Mask early = lanes & warp_->early; early && allocation) {
      if (is_write) throw Fault("a store before the wait of a dependent launch");
      if (allocation->has_result) throw Fault("a load of a kernel's result before the wait");
      allocation->read_early += size * __builtin_popcount(early);
    }
    if (allocation) {
      (is_write ? allocation->written : allocation->read) += size * __builtin_popcount(lanes);
      allocation->has_result |= is_write;
      if (counts_touched_bytes) {
        std::vector<bool>& touched = allocation->touched[is_write];
        touched.resize(bytes);
        for (int l = 0; l < kWarp; ++l)
          if (lanes >> l & 1) std::fill_n(touched.begin() + (at[l] - start), size, true);
      }
    }
    return at;
  }

  template <class T> Arithmetic Transfer(const Instruction& i) {
    bool is_write = i.words[0] == "st", is_volatile = i.has("volatile");
    return [=, space = SpaceOf(i), address = i.operands[!is_write],
            values = i.operands[is_write].registers](Register* r, Mask mask) {
      size_t count = values.size();
      Register at = Locate(space, r[address.registers[0]], address.offset, sizeof(T) * count, mask,
                           is_write, is_volatile);
      for (size_t k = 0; k < count; ++k) {
        Register& value = r[values[k]];
        auto data = [&](int l) -> T& { return reinterpret_cast<T*>(at[l])[k]; };
        if (is_write) EachLane(mask, [&](int l) { data(l) = value[l]; });
        else EachLane(mask, [&](int l) { value[l] = data(l); });
      }
    };
  }

  Arithmetic AsyncCopy(const Instruction& i) {
    constexpr size_t kBytes = 16;
    if (i.has("wait_all"))
      return [this](Register*, Mask mask) {
        for (Copy& copy : warp_->copies) {
          EachLane(copy.lanes & mask, [&](int l) {
            memcpy(reinterpret_cast<void*>(copy.to[l]), reinterpret_cast<void*>(copy.from[l]), kBytes);
          });
          copy.lanes &= ~mask;
        }
      };
    if (!i.has("cg") || i.operands.size() != 3) return nullptr;
    return [this, to = i.operands[0], from = i.operands[1]](Register* r, Mask mask) {
      warp_->copies.push_back({Locate(kShared, r[to.registers[0]], to.offset, kBytes, mask, true),
                               Locate(kGlobal, r[from.registers[0]], from.offset, kBytes, mask, false),
                               mask});
    };
  }

  Arithmetic Shuffle(const Instruction& i) {
    return [=, mode = i.words[2][0], to = i.operands[0].registers](Register* r, Mask mask) {
      Register offered = r[i[1]];
      EachLane(mask, [&](int l) {
        Mask members = r[i[4]][l];
        if (!(members >> l & 1)) throw Fault("a thread shuffles outside its mask");
        for (Group& group : warp_->groups)
          if (group.lanes & members) throw Fault("a thread in a shuffle's mask is elsewhere");
        int b = r[i[2]][l] & 31, segment = r[i[3]][l] >> 8 & 31, first = l & segment;
        int limit = first | (r[i[3]][l] & 31 & ~segment);
        int from = mode == 'u' ? l - b : mode == 'd' ? l + b : mode == 'b' ? l ^ b
                                                                           : first | (b & ~segment);
        bool valid = mode == 'u' ? from >= limit : from <= limit;
        from = valid ? from : l;
        r[to[0]][l] = mask >> from & 1 ? offered[from] : ~uint64_t(0);  // NaN
        if (to.size() > 1) r[to[1]][l] = valid;
      });
    };
  }

  // A fragment's layout is the hardware's to choose. Here each lane holds 8 elements of a row.
  Arithmetic TensorCore(const Instruction& i) {
    auto element = [](Register* r, const Operand& fragment, int index, int bits) {
      int place = index % 8 * bits;
      return std::pair(&r[fragment.registers[place / 32]][index / 8], place % 32);
    };
    auto get = [=](Register* r, const Operand& fragment, int index, int bits) {
      auto [word, shift] = element(r, fragment, index, bits);
      return uint32_t(*word) >> shift & ~0u >> (32 - bits);
    };
    auto put = [=](Register* r, const Operand& fragment, int index, int bits, uint64_t value) {
      auto [word, shift] = element(r, fragment, index, bits);
      *word = shift ? (*word & 0xffff) | value << shift : value;
    };
    if (!i.has("m16n16k16") || i.words.back()[0] != 'f' || i.has("bf16")) return nullptr;
    int bits = BitsOf(i.words.back());
    if (i.has("mma"))
      return [=, result_bits = BitsOf(i.words.end()[-2])](Register* r, Mask) {
        float a[kTile * kTile], b[kTile * kTile], sum[kTile * kTile];
        for (int k = 0; k < kTile * kTile; ++k) {
          a[k] = FromHalf(get(r, i.operands[1], k, 16));
          b[k] = FromHalf(get(r, i.operands[2], k, 16));
          uint32_t given = get(r, i.operands[3], k, bits);
          if (bits == 16) sum[k] = FromHalf(given);
          else memcpy(&sum[k], &given, 4);
        }
        for (int row = 0; row < kTile * kTile; row += kTile)
          for (int k = 0; k < kTile; ++k)
            for (int c = 0; c < kTile; ++c) sum[row + c] += a[row + k] * b[k * kTile + c];
        for (int k = 0; k < kTile * kTile; ++k) {
          uint32_t word;
          memcpy(&word, &sum[k], 4);
          put(r, i.operands[0], k, result_bits, result_bits == 16 ? ToHalf(sum[k]) : word);
        }
      };
    return [=, is_write = i.has("store"), by_rows = i.has("row"),
            space = SpaceOf(i)](Register* r, Mask) {
      const Operand &address = i.operands[!is_write], &fragment = i.operands[is_write];
      uint64_t start = r[address.registers[0]][0] + address.offset, stride = uint32_t(r[i[2]][0]);
      for (int place = 0, size = bits / 8; place < 8; ++place) {
        Register at;
        for (int l = 0; l < kWarp; ++l) {
          int row = l / 2, column = l % 2 * 8 + place;
          at[l] = start + (by_rows ? row * stride + column : column * stride + row) * size;
        }
        at = Locate(space, at, 0, size, ~0u, is_write);
        for (int l = 0; l < kWarp; ++l) {
          uint32_t word = is_write ? get(r, fragment, l * 8 + place, bits) : 0;
          char* data = reinterpret_cast<char*>(at[l]);
          if (is_write) memcpy(data, &word, size);
          else memcpy(&word, data, size), put(r, fragment, l * 8 + place, bits, word);
        }
      }
    };
  }

  Step StepOf(const Instruction& i) {
    Step step;
    const string &op = i.words[0], &type = i.words.back();
    if (!i.guard.registers.empty()) step.guard = i.guard.registers[0], step.negated = i.guard.negated;
    if (op == "bra") return step.kind = Step::kBranch, step.target = kernel_.labels.at(i.label), step;
    if (op == "ret" || op == "exit") return step.kind = Step::kExit, step;
    if ((op == "bar" || op == "barrier") && i.words[1] == "sync")
      return step.kind = Step::kBarrier, step;
    if (op == "shfl" || op == "wmma" || op == "activemask") step.kind = Step::kWarpWide;
    if (op == "st" && i.has("param")) {
      step.run = [this, value = i[1]](Register* r, Mask m) {
        call_arguments_.push_back(r[value][__builtin_ctz(m)]);
      };
    } else if (op == "call" && i.label == "__assertfail") {
      step.run = [this](Register*, Mask) {
        throw Fault(string("assertion failed: ") + reinterpret_cast<char*>(call_arguments_.at(0)));
      };
    } else if (op == "ld" || op == "st") {
      int bits = BitsOf(type) * (type[0] == 's' ? -1 : 1);
      step.run = bits == 8    ? Transfer<uint8_t>(i)  : bits == -8  ? Transfer<int8_t>(i)
                 : bits == 16 ? Transfer<uint16_t>(i) : bits == -16 ? Transfer<int16_t>(i)
                 : bits == 32 ? Transfer<uint32_t>(i) : bits == -32 ? Transfer<int32_t>(i)
                                                                    : Transfer<uint64_t>(i);
    } else if (op == "cvta") {
      uint64_t tag = uint64_t(SpaceOf(i)) << kSpaceShift;
      step.run = [tag, d = i[0], a = i[1]](Register* r, Mask mask) {
        EachLane(mask, [&](int l) { r[d][l] = r[a][l] ^ tag; });
      };
    } else if (op == "activemask") {
      step.run = [d = i[0]](Register* r, Mask m) { EachLane(m, [&](int l) { r[d][l] = m; }); };
    } else if (op == "griddepcontrol") {
      step.run = [this, waits = i.has("wait")](Register*, Mask m) {
        if (waits) warp_->early &= ~m, has_waited_ = true;
      };
    } else if (op == "cp") {
      step.run = AsyncCopy(i);
    } else {
      step.run = op == "shfl" ? Shuffle(i) : op == "wmma" ? TensorCore(i) : ArithmeticOf(i);
    }
    if (!step.run)
      step.run = [&i](Register*, Mask) {
        string name;
        for (const string& word : i.words) name += "." + word;
        throw Fault("the stand-in lacks the instruction " + name.substr(1));
      };
    return step;
  }

  const Launch& launch_;
  const Kernel& kernel_;
  Memory& memory_;
  int threads_;
  std::vector<char> shared_;
  std::vector<int16_t> writer_;
  std::vector<char> local_;
  std::vector<Warp> warps_;
  std::vector<Step> steps_;
  std::vector<Touch> reads_, writes_;  // of shared memory, since the last barrier
  std::vector<uint64_t> call_arguments_;  // of the first lane; no call returns
  Warp* warp_ = nullptr;
  bool has_waited_ = false;
};
}  // namespace

uint64_t Run(const Launch& launch, Memory& memory, uint64_t last_blocks) {
  Block block(launch, memory);
  uint64_t blocks = uint64_t(launch.grid[0]) * launch.grid[1] * launch.grid[2];
  for (uint64_t index = last_blocks ? blocks - last_blocks : 0; index < blocks; ++index)
    block.Run(index);
  return block.executed;
}
