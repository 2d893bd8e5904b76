// mma and wgmma. In either, one warp computes D = A B + C for 16 rows, and the layouts are those of the PTX manual.
//
// A tensor core adds its products to C with truncation, where the rest of a card rounds to the nearest. That biases a
// long sum, so it is done here too.
#include "executor/formats.h"

namespace emulator {
namespace {

constexpr int kRows = 16, kMostDepth = 16, kMostColumns = 256, kChunkBytes = 16;

// A row of eight columns: the four even ones and then the four odd ones, as D's registers want them.
using Octet = float __attribute__((vector_size(32)));

struct Factors {
  int depth;
  float a[kRows][kMostDepth];
  Octet b[kMostColumns / 8][kMostDepth];

  float& b_at(int k, int column) {
    return reinterpret_cast<float*>(&b[column / 8][k])[column % 2 * 4 + column % 8 / 2];
  }
};

// How many factors 32 bits hold, and the one at a place in them.
template <class Format>
constexpr int kInWord = std::is_same_v<Format, Tf32> ? 1 : 2;

template <class Format>
float factor_in(uint32_t word, int place) {
  return Format::from(word >> 16 * place);
}

// Four lanes share a row of A. Odd registers hold rows 8 to 15, and each pair of registers the next part of the depth.
template <class Format>
void gather_a(Factors& factors, Warp& warp, const Instruction& instruction, int registers) {
  for (int number = 0; number < registers; ++number) {
    const Slot& slot = warp.input(instruction, number);
    for (int lane = 0; lane < kLanes; ++lane) {
      float* row = factors.a[number % 2 * 8 + lane / 4] + (number / 2 * 4 + lane % 4) * kInWord<Format>;
      for (int place = 0; place < kInWord<Format>; ++place) row[place] = factor_in<Format>(slot.lane[lane], place);
    }
  }
}

// Four lanes share a column of B, and each register holds the next part of the depth.
template <class Format>
void gather_b(Factors& factors, Warp& warp, const Instruction& instruction, int first_input, int registers) {
  for (int number = 0; number < registers; ++number) {
    const Slot& slot = warp.input(instruction, first_input + number);
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int place = 0; place < kInWord<Format>; ++place) {
        const int k = (number * 4 + lane % 4) * kInWord<Format> + place;
        factors.b_at(k, lane / 4) = factor_in<Format>(slot.lane[lane], place);
      }
    }
  }
}

float truncated_sum(float a, float b) { return float(F64::from(F64::to(double(a) + b) & ~uint64_t{0} << 29)); }

// Four registers of D hold eight columns: the even and the odd ones of rows 0 to 7, and then of rows 8 to 15.
void multiply(const Factors& factors, Warp& warp, const Instruction& instruction, const uint32_t* addend_slots) {
  for (int first = 0; first < instruction.outputs; first += 2) {
    const Octet* b = factors.b[first / 4];
    const auto* a = factors.a + first % 4 * 4;
    Octet sums[8] = {};
    for (int k = 0; k < factors.depth; ++k) {
      for (int row = 0; row < 8; ++row) sums[row] += a[row][k] * b[k];
    }
    for (int parity = 0; parity < 2; ++parity) {
      float products[kLanes];
      for (int row = 0; row < 8; ++row) {
        memcpy(products + 4 * row, reinterpret_cast<float*>(sums + row) + 4 * parity, 16);
      }
      Slot result = addend_slots ? warp.slots[addend_slots[first + parity]] : Slot{};
      for (int lane = 0; lane < kLanes; ++lane) {
        result.lane[lane] = F32::to(truncated_sum(F32::from(result.lane[lane]), products[lane]));
      }
      warp.output(instruction, first + parity) = result;
    }
  }
}

// The inputs are A's registers, half as many for B, and C's four.
template <class Format>
void mma(Warp& warp, const Instruction& instruction, Mask) {
  const int b_registers = (instruction.inputs - 4) / 3;
  Factors factors;
  factors.depth = 4 * b_registers * kInWord<Format>;
  gather_a<Format>(factors, warp, instruction, 2 * b_registers);
  gather_b<Format>(factors, warp, instruction, 2 * b_registers, b_registers);
  multiply(factors, warp, instruction, instruction.input_slots() + 3 * b_registers);
}

// Where a matrix lies in shared memory. A "line" is a row of A or a column of B.
struct Descriptor {
  explicit Descriptor(uint64_t bits)
      : start((bits & 0x3fff) << 4),
        leading((bits >> 16 & 0x3fff) << 4),
        stride((bits >> 32 & 0x3fff) << 4),
        is_swizzled(bits >> 62),
        width(is_swizzled ? 256 >> (bits >> 62) : kChunkBytes) {
    if (bits >> 49 & 7) throw Fault{"the emulator lacks descriptors with a base offset"};
  }

  // The first or second 16 bytes of a line.
  uint32_t along_depth(uint32_t line, uint32_t half) const {
    return swizzled(start + line / 8 * stride + line % 8 * width + half * (is_swizzled ? kChunkBytes : leading));
  }

  // Eight lines from this one on, at one depth, of a transposed 16-bit matrix.
  uint32_t across_lines(uint32_t line, uint32_t k) const {
    const uint32_t line_step = is_swizzled ? leading : stride, depth_step = is_swizzled ? stride : leading;
    return swizzled(start + 2 * line % width + 2 * line / width * line_step + k % 8 * width + k / 8 * depth_step);
  }

  uint32_t swizzled(uint32_t offset) const { return offset ^ (offset >> 7 & (width / kChunkBytes - 1)) << 4; }

  uint32_t start, leading, stride;
  bool is_swizzled;
  uint32_t width;  // of the swizzle, in bytes
};

// Calls `put(line, k, value)` for `lines` lines from `first_line` on, which count from 0 there.
template <class Format, class Put>
void read_described(Warp& warp, const Instruction& instruction, uint64_t bits, int first_line, int lines,
                    bool transposed, const Put& put) {
  constexpr int kInChunk = 4 * kInWord<Format>;
  const Descriptor descriptor(bits);
  const Access reader = warp.access(instruction, kSeveralLanes);
  for (int chunk = 0; chunk < 2 * lines; ++chunk) {
    const int line = transposed ? chunk / 16 * 8 : chunk / 2, k = transposed ? chunk % 16 : chunk % 2 * kInChunk;
    const uint32_t offset =
        transposed ? descriptor.across_lines(first_line + line, k)
                   : descriptor.along_depth(first_line + line, chunk % 2);
    check_bounds(offset, kChunkBytes, warp.block.shared.size(), 0);
    uint32_t words[4];
    memcpy(words, warp.block.shared.start_product_read(offset, kChunkBytes, reader), kChunkBytes);
    warp.product_reads.add({offset, reader.instruction});
#pragma GCC unroll 8
    for (int place = 0; place < kInChunk; ++place) {
      const float value = factor_in<Format>(words[place / kInWord<Format>], place % kInWord<Format>);
      transposed ? put(line + place, k, value) : put(line, k + place, value);
    }
  }
}

// The inputs are A's four registers or its descriptor, B's descriptor, whether to add to D, and whether A and B are
// transposed. Each of a warpgroup's four warps takes its own 16 rows of A, and reads all of B.
template <class Format>
void wgmma(Warp& warp, const Instruction& instruction, Mask) {
  const int a_inputs = instruction.inputs - 4;
  const auto is_set = [&](int number) { return warp.input(instruction, a_inputs + number).lane[0] & 1; };
  Factors factors;
  factors.depth = 8 * kInWord<Format>;
  if (a_inputs == 4) {
    gather_a<Format>(factors, warp, instruction, 4);
  } else {
    read_described<Format>(warp, instruction, warp.wide_input(instruction, 0, 0), warp.index % 4 * kRows, kRows,
                           is_set(2), [&](int row, int k, float value) { factors.a[row][k] = value; });
  }
  read_described<Format>(warp, instruction, warp.wide_input(instruction, a_inputs, 0), 0, 2 * instruction.outputs,
                         is_set(3), [&](int column, int k, float value) { factors.b_at(k, column) = value; });
  multiply(factors, warp, instruction, is_set(1) ? instruction.operands : nullptr);
  warp.results.start(instruction);
}

}  // namespace

void Warp::wait_for_products(size_t groups_left) {
  results.wait(groups_left);
  product_reads.wait(groups_left, [&](ProductRead read) {
    block.shared.finish_product_read(read.offset, kChunkBytes,
                                     access(block.launch.instructions[read.instruction], kSeveralLanes));
  });
}

void define_matrix_operations(Operations& all) {
  all["mma.f16"] = mma<F16>;
  all["mma.bf16"] = mma<Bf16>;
  all["mma.tf32"] = mma<Tf32>;
  all["wgmma.f16"] = wgmma<F16>;
  all["wgmma.bf16"] = wgmma<Bf16>;
  all["wgmma.tf32"] = wgmma<Tf32>;
  all["wgmma.commit_group"] = [](Warp& warp, const Instruction&, Mask) {
    warp.product_reads.commit();
    warp.results.commit();
  };
  all["wgmma.wait_group"] = [](Warp& warp, const Instruction& instruction, Mask) {
    warp.wait_for_products(warp.input(instruction, 0).lane[0]);
  };
}

}  // namespace emulator
