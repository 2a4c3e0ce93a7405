#include "ptx.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <sstream>

using std::string;

bool Instruction::has(const string& word) const {
  return std::find(words.begin(), words.end(), word) != words.end();
}

int BitsOf(const string& type) {
  static const std::map<string, int> named = {{"pred", 1},    {"bf16", 16},   {"f16x2", 32},
                                              {"bf16x2", 32}, {"e4m3x2", 16}, {"e5m2x2", 16}};
  if (named.count(type)) return named.at(type);
  bool plain = type.size() > 1 && strchr("bsuf", type[0]) && isdigit(type[1]);
  return plain ? std::stoi(type.substr(1)) : 0;
}

namespace {
std::string_view Section(const char* cubin, const char* name) {
  auto* header = reinterpret_cast<const Elf64_Ehdr*>(cubin);
  if (strncmp(cubin, ELFMAG, SELFMAG)) return {};
  auto* sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header->e_shoff);
  const char* names = cubin + sections[header->e_shstrndx].sh_offset;
  for (auto* section = sections; section < sections + header->e_shnum; ++section)
    if (!strcmp(names + section->sh_name, name)) return {cubin + section->sh_offset, section->sh_size};
  return {};
}
}  // namespace

string PtxInCubin(const char* cubin) {
  string text(Section(cubin, ".nv_debug_ptx_txt"));
  std::replace(text.begin(), text.end(), '\0', '\n');
  return text;
}

std::map<string, int> RegistersInCubin(const char* cubin) {
  // `.nv.info` is a run of attributes. One that has a size is followed by so many bytes.
  struct Attribute { uint8_t format, kind; uint16_t size; uint32_t symbol, value; };
  constexpr uint8_t kHasSize = 4, kRegisterCount = 0x2f;
  constexpr size_t kHeadBytes = 4;
  std::string_view info = Section(cubin, ".nv.info");
  auto* symbols = reinterpret_cast<const Elf64_Sym*>(Section(cubin, ".symtab").data());
  const char* names = Section(cubin, ".strtab").data();
  std::map<string, int> counts;
  for (size_t at = 0; at < info.size();) {
    auto* attribute = reinterpret_cast<const Attribute*>(info.data() + at);
    if (attribute->kind == kRegisterCount)
      counts[names + symbols[attribute->symbol].st_name] = attribute->value;
    at += kHeadBytes + (attribute->format == kHasSize ? attribute->size : 0);
  }
  return counts;
}

namespace {
struct Variable { string name, space; size_t size, alignment; Table table; };

class Reader {
 public:
  explicit Reader(const string& text) {
    auto in_word = [](char c) { return isalnum(c) || strchr("_$%.", c); };
    for (size_t at = 0, end; at < text.size(); at = end) {
      end = at + 1;
      if (!text.compare(at, 2, "//")) end = text.find('\n', at);
      if (isspace(text[at]) || end != at + 1) continue;
      while (in_word(text[at]) && end < text.size()) {
        if (!text.compare(end, 2, "::")) end += 2;
        else if (in_word(text[end])) ++end;
        else break;
      }
      tokens_.push_back(text.substr(at, end - at));
    }
  }

  std::map<string, Kernel> Module() {
    std::map<string, Kernel> kernels;
    while (at_ < tokens_.size()) {
      if (Take(".entry")) {
        kernel_ = &kernels[Peek()];
        Entry();
      } else if (Peek() == ".shared" || Peek() == ".global" || Peek() == ".const") {
        Declare();
      } else {
        ++at_;
      }
    }
    return kernels;
  }

 private:
  const string& Peek(size_t ahead = 0) { return tokens_.at(at_ + ahead); }
  const string& Next() { return tokens_.at(at_++); }
  bool Take(const char* token) { return Peek() == token && ++at_; }

  // `.shared .align 4 .b8 name[64]`
  Variable Declare() {
    Variable variable{"", Next(), 1, 0};
    while (Peek()[0] == '.') {
      if (Take(".ptr")) Take(".global"), Take(".align") && ++at_;  // describes what it points to
      else if (Take(".align")) variable.alignment = std::stoul(Next());
      else variable.size = std::max(BitsOf(Next().substr(1)) / 8, 1);
    }
    variable.alignment = std::max(variable.alignment, variable.size);
    variable.name = Next();
    if (Take("[")) variable.size *= Peek() == "]" ? 0 : std::stoul(Next()), Take("]");
    if (Peek() == "=" && Peek(1) == "{") variable.table = ReadTable(variable.size);
    return variables_[variable.name] = variable;
  }

  // `= {70, 210}`, in which NVRTC lists bytes and leaves out the zeros at the end.
  Table ReadTable(size_t size) {
    auto table = std::make_shared<std::vector<char>>();
    for (at_ += 2; isdigit(Peek()[0]); Take(",")) table->push_back(Number());
    table->resize(size);
    return Take("}") ? table : nullptr;
  }

  uint64_t AddressOf(const Variable& variable) {
    if (addresses_.count(variable.name)) return addresses_[variable.name];
    if (variable.space == ".global" && variable.table) {
      kernel_->tables.push_back(variable.table);
      return addresses_[variable.name] = reinterpret_cast<uint64_t>(variable.table->data());
    }
    if (variable.space == ".global" || variable.space == ".const") return 0;  // faults if used
    if (!variable.size) return kDynamicShared;
    size_t& used = variable.space == ".param"   ? kernel_->parameter_bytes
                   : variable.space == ".local" ? kernel_->local_bytes
                                                : kernel_->shared_bytes;
    size_t start = (used + variable.alignment - 1) / variable.alignment * variable.alignment;
    used = start + variable.size;
    return addresses_[variable.name] = start;
  }

  void Entry() {
    kernel_->name = Next();
    addresses_.clear();
    while (!Take("{")) {
      if (Peek() == ".param") {
        Variable parameter = Declare();
        kernel_->parameters.push_back({AddressOf(parameter), parameter.size});
      } else if (Next() == ".maxntid") {
        kernel_->most_threads = std::stoi(Next());
        while (Take(",")) kernel_->most_threads *= std::stoi(Next());
      }
    }
    for (int depth = 1; depth;) {
      if (Take("{")) ++depth;
      else if (Take("}")) --depth;
      else if (Peek() == ".shared" || Peek() == ".local") Declare();
      else if (Peek(1) == ":") kernel_->labels[Next()] = kernel_->code.size(), ++at_;
      else if (Peek()[0] == '.' || Peek() == ";") while (Next() != ";") continue;
      else Statement();
    }
  }

  void Statement() {
    Instruction instruction;
    if (Take("@")) instruction.guard = ReadOperand();
    std::istringstream opcode(Next());
    for (string word; getline(opcode, word, '.');) instruction.words.push_back(word);
    if (instruction.words[0] == "bra") instruction.label = Next();
    if (instruction.words[0] == "call")
      for (instruction.label = Peek(); Peek() != ";";) ++at_;
    while (!Take(";")) instruction.operands.push_back(ReadOperand()), Take(",");
    kernel_->code.push_back(instruction);
  }

  Operand ReadOperand() {
    Operand operand;
    operand.negated = Take("!");
    bool bracketed = Take("["), braced = Take("{");
    do operand.registers.push_back(ReadRegister());
    while (Take(braced ? "," : "|"));
    if (bracketed && Take("+")) operand.offset = Number();
    if (bracketed || braced) ++at_;
    return operand;
  }

  uint64_t Number() {
    if (Take("-")) return -Number();
    const string& text = Next();
    bool is_float = text.size() > 2 && text[0] == '0' && strchr("fFdD", text[1]);
    return is_float ? std::stoull(text.substr(2), nullptr, 16) : std::stoull(text, nullptr, 0);
  }

  int ReadRegister() {
    auto named = [&](const string& name) {
      return kernel_->registers.emplace(name, kernel_->registers.size()).first->second;
    };
    bool is_variable = variables_.count(Peek());
    if (!is_variable && !isdigit(Peek()[0]) && Peek() != "-") return named(Next());
    uint64_t value = is_variable ? AddressOf(variables_[Next()]) : Number();
    int index = named(std::to_string(value));
    kernel_->constants[index] = value;
    return index;
  }

  std::vector<string> tokens_;
  size_t at_ = 0;
  Kernel* kernel_ = nullptr;
  std::map<string, Variable> variables_;
  std::map<string, uint64_t> addresses_;
};
}  // namespace

std::map<string, Kernel> ReadPtx(const string& text) { return Reader(text).Module(); }
