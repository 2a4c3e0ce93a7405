// PTX's arithmetic. Fast math is in the instructions: `.ftz` flushes subnormals, `powf` has become
// lg2 and ex2, and `div.approx` multiplies by a reciprocal. Other approximations are exact here.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "ptx.h"

using std::string;
using U = uint64_t;

namespace {
template <class To, class From> To Bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Applies `f` to up to three source operands in every lane.
template <class F> Arithmetic Lanes(const Instruction& i, F f) {
  size_t last = i.operands.size() - 1;
  int d = i[0], a = i[1], b = i[std::min<size_t>(2, last)], c = i[last];
  return [=](Register* r, Mask mask) {
    U *to = r[d].data(), *x = r[a].data(), *y = r[b].data(), *z = r[c].data();
    F lane = f;
#pragma GCC ivdep
    for (U l = 0; l < kWarp; ++l) {
      U result = lane(x[l], y[l], z[l]), on = -(U(mask) >> l & 1);
      to[l] = (result & on) | (to[l] & ~on);
    }
  };
}

struct Integer {
  int bits;
  bool is_signed;
  explicit Integer(const string& type) : bits(BitsOf(type)), is_signed(type[0] == 's') {}
  // A register's upper bits hold anything, so whoever needs them extends the value first.
  int64_t operator()(U x) const {
    return is_signed ? int64_t(x << (64 - bits)) >> (64 - bits) : x << (64 - bits) >> (64 - bits);
  }
  __int128 wide(U x) const { return is_signed ? __int128((*this)(x)) : __int128(U((*this)(x))); }
};

using Rounding = double (*)(double);
Rounding RoundingOf(const Instruction& i) {
  if (i.has("rz") || i.has("rzi")) return trunc;
  if (i.has("rm") || i.has("rmi")) return floor;
  if (i.has("rp") || i.has("rpi")) return ceil;
  return rint;
}

uint32_t Flushed(uint32_t single) { return single & (single & 0x7f800000 ? ~0u : 0x80000000); }
float Single(U bits) { return Bits<float>(Flushed(bits)); }
U FromSingle(float value) { return Flushed(Bits<uint32_t>(value)); }

struct Float {
  int bits = 0, mantissa = 0;
  bool has_infinity = true, flushes = false, saturates = false;
  Rounding round = rint;

  Float(int bits, int mantissa) : bits(bits), mantissa(mantissa) {}
  Float(const Instruction& i, const string& type) : round(RoundingOf(i)) {
    static const std::map<string, std::pair<int, int>> formats = {
        {"f64", {64, 52}}, {"f32", {32, 23}}, {"f16", {16, 10}},
        {"bf16", {16, 7}}, {"e4m3", {8, 3}},  {"e5m2", {8, 2}}};
    string name = type.substr(0, type.find('x'));
    if (formats.count(name)) std::tie(bits, mantissa) = formats.at(name);
    has_infinity = name != "e4m3", saturates = i.has("satfinite");
    flushes = i.has("ftz") && (bits == 32 || i.words[0] != "cvt");
  }
  U sign() const { return U(1) << (bits - 1); }
  U largest() const { return has_infinity ? sign() - (U(1) << mantissa) - 1 : sign() - 2; }
  int least_exponent() const { return 2 - (1 << (bits - mantissa - 2)); }
  static double Power(int exponent) { return Bits<double>(U(exponent + 1023) << 52); }

  double operator()(U x) const {
    if (bits == 64) return Bits<double>(x);
    U size = x & (sign() - 1), fraction = size & ((U(1) << mantissa) - 1);
    int exponent = size >> mantissa;
    double value = exponent ? fraction + (U(1) << mantissa) : flushes ? 0 : fraction;
    value *= Power(std::max(exponent, 1) - 1 + least_exponent() - mantissa);
    if (size > largest()) value = has_infinity && !fraction ? INFINITY : NAN;
    return x & sign() ? -value : value;
  }

  U Encode(double value) const {
    if (bits == 64) return Bits<U>(value);
    if (std::isnan(value)) return sign() - 1;
    U size = largest() + 1;
    if (!std::isinf(value)) {
      int exponent = std::max(int(Bits<U>(value) >> 52 & 2047) - 1023, least_exponent());
      U steps = std::abs(round(value * Power(mantissa - exponent)));
      size = (U(exponent - least_exponent()) << mantissa) + steps;
    }
    if (size > largest()) size = largest() + !saturates;
    if (flushes && !(size >> mantissa)) size = 0;
    return std::signbit(value) ? size | sign() : size;
  }
};

// Bit 0 is set if it holds for "less", then "equal", "greater" and "unordered".
int Relation(const string& name) {
  static const std::map<string, int> relations = {
      {"lt", 1},   {"eq", 2},   {"le", 3},   {"gt", 4},   {"ne", 5},   {"ge", 6},   {"num", 7},
      {"nan", 8},  {"ltu", 9},  {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14},
      {"lo", 1},   {"ls", 3},   {"hi", 4},   {"hs", 6}};
  return relations.at(name);
}
template <class T> U Holds(int relation, T a, T b) {
  return relation >> (a < b ? 0 : a == b ? 1 : a > b ? 2 : 3) & 1;
}

Arithmetic Move(const Instruction& i) {
  auto to = i.operands[0].registers, from = i.operands[1].registers;
  if (to.size() == from.size()) return Lanes(i, [](U a, U, U) { return a; });
  int bits = BitsOf(i.words.back()) / std::max(to.size(), from.size());
  return [=](Register* r, Mask mask) {
    for (int l = 0; l < kWarp; ++l) {
      if (!(mask >> l & 1)) continue;
      U whole = to.size() > 1 ? r[from[0]][l] : 0;
      for (size_t k = 0; to.size() == 1 && k < from.size(); ++k)
        whole |= (r[from[k]][l] & ((U(1) << bits) - 1)) << k * bits;
      for (size_t k = 0; k < to.size(); ++k) r[to[k]][l] = whole >> k * bits;
    }
  };
}

Arithmetic Convert(const Instruction& i) {
  string target = i.words.end()[-2], source = i.words.back();
  Float to(i, target), from(i, source);
  Integer to_int(target), from_int(source);
  if (!to.bits && !from.bits)
    return i.has("sat") ? nullptr : Lanes(i, [=](U a, U, U) { return to_int(from_int(a)); });
  if (!from.bits) return Lanes(i, [=](U a, U, U) { return to.Encode(from_int.wide(a)); });
  if (!to.bits)
    return Lanes(i, [=](U a, U, U) {
      long double end = ldexpl(1, to_int.bits - to_int.is_signed), value = from.round(from(a));
      value = std::isnan(value) ? 0 : std::clamp(value, to_int.is_signed ? -end : 0, end - 1);
      return U(__int128(value));
    });
  bool whole = i.has("rni") || i.has("rzi") || i.has("rmi") || i.has("rpi"), unit = i.has("sat");
  auto one = [=](U a) {
    double value = whole ? from.round(from(a)) : from(a);
    return to.Encode(unit ? fmin(fmax(value, 0), 1) : value);
  };
  if (BitsOf(target) == to.bits) return Lanes(i, [=](U a, U, U) { return one(a); });
  if (BitsOf(source) == from.bits)
    return Lanes(i, [=](U a, U b, U) { return one(a) << to.bits | one(b); });
  return Lanes(i, [=](U a, U, U) { return one(a >> from.bits) << to.bits | one(a); });
}

Arithmetic OnFloats(const Instruction& i, Float f) {
  const string& op = i.words[0];
  if (f.bits == 32 && f.flushes && f.round == Rounding(rint) && !i.has("sat")) {
#define SINGLE(name, result) \
  if (op == name) return Lanes(i, [](U a, U b, U c) { return FromSingle(result); })
    SINGLE("add", Single(a) + Single(b));
    SINGLE("mul", Single(a) * Single(b));
    SINGLE("fma", fmaf(Single(a), Single(b), Single(c)));
    if (i.has("approx")) SINGLE("div", Single(a) * Single(FromSingle(1 / Single(b))));
  }
  using Function = std::function<double(double, double, double)>;
#define REAL(name, result) {name, [](double a, double b, double c) -> double { return result; }}
  static const std::map<string, Function> functions = {
      REAL("add", a + b),        REAL("sub", a - b),      REAL("mul", a * b),
      REAL("fma", fma(a, b, c)), REAL("div", a / b),      REAL("rcp", 1 / a),
      REAL("neg", -a),           REAL("abs", fabs(a)),    REAL("copysign", copysign(b, a)),
      REAL("min", fmin(a, b)),   REAL("max", fmax(a, b)), REAL("sqrt", sqrt(a)),
      REAL("ex2", exp2(a)),      REAL("lg2", log2(a)),    REAL("rsqrt", 1 / sqrt(a)),
      REAL("sin", sin(a)),       REAL("cos", cos(a)),     REAL("tanh", tanh(a))};
  Function function = functions.count(op) ? functions.at(op) : nullptr;
  if (op == "setp" || op == "set") {
    int relation = Relation(i.words[1]);
    if (op == "setp") return Lanes(i, [=](U a, U b, U) { return Holds(relation, f(a), f(b)); });
    if (i.words.end()[-2] != i.words.back()) return nullptr;
    function = [=](double a, double b, double) { return Holds(relation, a, b); };
  }
  if (!function || i.has("relu")) return nullptr;
  bool unit = i.has("sat"), keeps_nan = i.has("NaN");
  auto one = [=](U a, U b, U c) {
    double value = keeps_nan && std::isunordered(f(a), f(b)) ? NAN : function(f(a), f(b), f(c));
    return f.Encode(unit ? fmin(fmax(value, 0), 1) : value);
  };
  if (BitsOf(i.words.back()) == f.bits) return Lanes(i, one);
  return Lanes(i, [=](U a, U b, U c) {
    return one(a >> 16, b >> 16, c >> 16) << 16 | one(a, b, c);
  });
}

U Permute(U a, U b, U selector) {
  U bytes = b << 32 | uint32_t(a), result = 0;
  for (int k = 0; k < 4; ++k, selector >>= 4) {
    int8_t byte = bytes >> (selector & 7) * 8;
    result |= U(uint8_t(selector & 8 ? byte >> 7 : byte)) << k * 8;
  }
  return result;
}

Arithmetic OnIntegers(const Instruction& i, Integer n) {
  const string& op = i.words[0];
#define WHOLE(name, result) \
  if (op == name) return Lanes(i, [=](U a, U b, U c) -> U { return result; })
  if (i.has("sat") || i.has("cc")) return nullptr;
  if (op == "setp") {
    int relation = Relation(i.words[1]);
    U flip = n.is_signed ? U(1) << 63 : 0;
    WHOLE("setp", Holds(relation, n(a) ^ flip, n(b) ^ flip));
  }
  if (i.words.size() == 4 && i.words[2] == "u32" && i.words[3] == "u32") {
    int first = i.has("hi") ? 16 : 0;  // which two bytes of b the halves of a are multiplied by
    WHOLE("dp2a", (a & 0xFFFF) * (b >> first & 255) + (a >> 16 & 0xFFFF) * (b >> first >> 8 & 255) + c);
  }
  if (i.has("hi")) {
    WHOLE("mul", n.wide(a) * n.wide(b) >> n.bits);
    WHOLE("mad", (n.wide(a) * n.wide(b) >> n.bits) + c);
  }
  WHOLE("add", a + b);
  WHOLE("sub", a - b);
  WHOLE("mul", U(n(a)) * n(b));
  WHOLE("mad", U(n(a)) * n(b) + c);
  WHOLE("div", n(b) ? n.wide(a) / n.wide(b) : -1);
  WHOLE("rem", n(b) ? n.wide(a) % n.wide(b) : -1);
  WHOLE("min", n.wide(a) < n.wide(b) ? a : b);
  WHOLE("max", n.wide(a) > n.wide(b) ? a : b);
  WHOLE("abs", n(a) < 0 ? -a : a);
  WHOLE("neg", -a);
  WHOLE("and", a & b);
  WHOLE("or", a | b);
  WHOLE("xor", a ^ b);
  WHOLE("not", ~a);
  WHOLE("shl", uint32_t(b) < 64 ? a << uint32_t(b) : 0);
  WHOLE("shr", n.wide(a) >> std::min(uint32_t(b), 64u));
  WHOLE("clz", n(a) ? __builtin_clzll(n(a)) - (64 - n.bits) : n.bits);
  if (i.words.size() == 2) WHOLE("prmt", Permute(a, b, c));
  if (i.has("wrap") && i.has("l")) WHOLE("shf", (b << 32 | uint32_t(a)) << (c & 31) >> 32);
  if (i.has("wrap")) WHOLE("shf", (b << 32 | uint32_t(a)) >> (c & 31));
  if (!n.is_signed) WHOLE("bfe", U(n(a)) >> (b & 255) & ((U(1) << (c & 255)) - 1));
  if (op != "bfi") return nullptr;
  return [d = i[0], a = i[1], b = i[2], at = i[3], size = i[4]](Register* r, Mask mask) {
    for (int l = 0; l < kWarp; ++l) {
      U shift = r[at][l] & 63, field = ((U(1) << (r[size][l] & 63)) - 1) << shift;
      if (mask >> l & 1) r[d][l] = (r[b][l] & ~field) | (r[a][l] << shift & field);
    }
  };
}
}  // namespace

Arithmetic ArithmeticOf(const Instruction& i) {
  const string &op = i.words[0], &type = i.words.back();
  if (!BitsOf(type) || i.operands.size() < 2) return nullptr;
  if (op == "mov") return Move(i);
  if (op == "cvt") return Convert(i);
  if (op == "selp") return Lanes(i, [](U a, U b, U c) { return c & 1 ? a : b; });
  if (op == "setp" && (i.operands.size() > 3 || i.operands[0].registers.size() > 1)) return nullptr;
  Float format(i, type);
  return format.bits ? OnFloats(i, format) : OnIntegers(i, Integer(type));
}

double FromHalf(U bits) {
  static const auto table = [] {
    std::vector<float> values(1 << 16);
    for (U k = 0; k < values.size(); ++k) values[k] = Float(16, 10)(k);
    return values;
  }();
  return table[uint16_t(bits)];
}
U ToHalf(double value) { return Float(16, 10).Encode(value); }
