// Loads, stores and asynchronous copies. An address is two inputs: a base, and a constant offset.
#include "executor/operations.h"

namespace emulator {
namespace {

constexpr uint32_t kWidestAccess = 16;

// An address that has passed the check of its bounds.
struct Place {
  uint8_t* data;
  WatchedMemory* watched;  // Null where there can be no race: in a thread's own memory, and in the parameters.

  uint64_t offset() const { return data - watched->data(); }
};

Place locate(Warp& warp, const Instruction& instruction, Space space, int first_input, uint32_t bytes, int lane) {
  Block& block = warp.block;
  if (space == Space::kShared) {  // Its addresses have 32 bits.
    const uint32_t offset =
        warp.input(instruction, first_input).lane[lane] + warp.input(instruction, first_input + 1).lane[lane];
    check_bounds(offset, bytes, block.shared.size(), lane);
    return {block.shared.data() + offset, &block.shared};
  }
  uint64_t address =
      warp.wide_input(instruction, first_input, lane) + warp.wide_input(instruction, first_input + 1, lane);
  if (space == Space::kGeneric) {
    space = Space(address >> kSpaceShift);
    address &= (uint64_t{1} << kSpaceShift) - 1;
  }
  if (space == Space::kLocal) {
    check_bounds(address, bytes, block.launch.local_bytes, lane);
    return {warp.local_memory(lane) + address, nullptr};
  }
  if (space == Space::kParameter) {
    check_bounds(address, bytes, block.launch.parameter_bytes, lane);
    return {const_cast<uint8_t*>(block.launch.parameters) + address, nullptr};
  }
  WatchedMemory& memory = space == Space::kShared ? block.shared : block.global.holding(address, lane);
  const uint64_t offset = space == Space::kShared ? address : address - reinterpret_cast<uint64_t>(memory.data());
  check_bounds(offset, bytes, memory.size(), lane);
  return {memory.data() + offset, &memory};
}

template <class Element>
void load(Warp& warp, const Instruction& instruction, Mask mask) {
  const uint32_t bytes = instruction.outputs * sizeof(Element);
  for_each_lane(mask, [&](int lane) {
    const Place place = locate(warp, instruction, instruction.space, 0, bytes, lane);
    if (place.watched && !instruction.is_volatile) {
      place.watched->read(place.offset(), bytes, warp.access(instruction, lane));
    }
    for (int number = 0; number < instruction.outputs; ++number) {
      Element element;
      memcpy(&element, place.data + number * sizeof element, sizeof element);
      const uint64_t extended = instruction.is_signed ? uint64_t(std::make_signed_t<Element>(element)) : element;
      Slot* output = &warp.output(instruction, number);
      output[0].lane[lane] = uint32_t(extended);
      if (instruction.has_wide_outputs) output[1].lane[lane] = uint32_t(extended >> 32);
    }
  });
}

template <class Element>
void store(Warp& warp, const Instruction& instruction, Mask mask) {
  const int count = instruction.inputs - 2;
  const uint32_t bytes = count * sizeof(Element);
  for_each_lane(mask, [&](int lane) {
    Element elements[kWidestAccess / sizeof(Element)];
    for (int number = 0; number < count; ++number) {
      elements[number] = sizeof(Element) == 8 ? warp.wide_input(instruction, 2 + number, lane)
                                              : warp.input(instruction, 2 + number).lane[lane];
    }
    const Place place = locate(warp, instruction, instruction.space, 0, bytes, lane);
    if (place.watched) {
      place.watched->write(place.offset(), bytes, reinterpret_cast<uint8_t*>(elements), warp.access(instruction, lane));
    } else {
      memcpy(place.data, elements, bytes);
    }
  });
}

// Like a volatile load, it is meant to meet other threads' accesses, and is not checked for races.
void atomic_minimum(Warp& warp, const Instruction& instruction, Mask mask) {
  for_each_lane(mask, [&](int lane) {
    auto* word = reinterpret_cast<uint64_t*>(locate(warp, instruction, instruction.space, 0, 8, lane).data);
    const uint64_t before = *word;
    *word = std::min(before, warp.wide_input(instruction, 2, lane));
    Slot* output = &warp.output(instruction, 0);
    output[0].lane[lane] = uint32_t(before);
    output[1].lane[lane] = uint32_t(before >> 32);
  });
}

// The inputs are the address in shared memory, that in global memory, and how many bytes to read. The rest are zeros.
void start_copy(Warp& warp, const Instruction& instruction, Mask mask) {
  const uint32_t bytes = instruction.element_bytes;
  for_each_lane(mask, [&](int lane) {
    const Access access = warp.access(instruction, lane);
    Copy copy{uint32_t(locate(warp, instruction, Space::kShared, 0, bytes, lane).offset()), bytes, {}};
    const uint32_t bytes_read = warp.input(instruction, 4).lane[lane];
    if (bytes_read > bytes) throw Fault{"a copy reads more than it writes", lane};
    if (bytes_read > 0) {
      const Place source = locate(warp, instruction, Space::kGlobal, 2, bytes, lane);
      memcpy(copy.values, source.watched->read(source.offset(), bytes, access), bytes_read);
    }
    warp.block.shared.start_copy(copy.offset, bytes, access);
    warp.copies.add(copy);
  });
}

// ldmatrix and stmatrix move up to four 8 × 8 matrices of 16-bit elements. Lane 8 m + r gives the address of row r of
// matrix m. A lane's register for a matrix holds two neighbours in row lane / 4, or if transposed in that column.
struct Matrices {
  uint16_t elements[4][8][8];

  uint8_t* row_of(int lane) { return reinterpret_cast<uint8_t*>(elements[lane / 8][lane % 8]); }

  uint16_t& held_by(int lane, int matrix, int half, bool transposed) {
    const int line = lane / 4, place = lane % 4 * 2 + half;
    return transposed ? elements[matrix][place][line] : elements[matrix][line][place];
  }
};

void load_matrices(Warp& warp, const Instruction& instruction, Mask) {
  Matrices matrices;
  for (int lane = 0; lane < 8 * instruction.outputs; ++lane) {
    const uint64_t offset = locate(warp, instruction, Space::kShared, 0, 16, lane).offset();
    memcpy(matrices.row_of(lane), warp.block.shared.read(offset, 16, warp.access(instruction, kSeveralLanes)), 16);
  }
  for (int matrix = 0; matrix < instruction.outputs; ++matrix) {
    Slot& output = warp.output(instruction, matrix);
    for (int lane = 0; lane < kLanes; ++lane) {
      output.lane[lane] = matrices.held_by(lane, matrix, 0, instruction.transposes) |
                          uint32_t(matrices.held_by(lane, matrix, 1, instruction.transposes)) << 16;
    }
  }
}

void store_matrices(Warp& warp, const Instruction& instruction, Mask) {
  Matrices matrices;
  const int count = instruction.inputs - 2;
  for (int matrix = 0; matrix < count; ++matrix) {
    const Slot& input = warp.input(instruction, 2 + matrix);
    for (int lane = 0; lane < kLanes; ++lane) {
      matrices.held_by(lane, matrix, 0, instruction.transposes) = uint16_t(input.lane[lane]);
      matrices.held_by(lane, matrix, 1, instruction.transposes) = uint16_t(input.lane[lane] >> 16);
    }
  }
  for (int lane = 0; lane < 8 * count; ++lane) {
    const uint64_t offset = locate(warp, instruction, Space::kShared, 0, 16, lane).offset();
    warp.block.shared.write(offset, 16, matrices.row_of(lane), warp.access(instruction, kSeveralLanes));
  }
}

}  // namespace

void Warp::wait_for_copies(size_t groups_left) {
  copies.wait(groups_left, [&](const Copy& copy) { block.shared.finish_copy(copy.offset, copy.bytes, copy.values); });
}

void define_memory_operations(Operations& all) {
  all["ld.8"] = load<uint8_t>;
  all["ld.16"] = load<uint16_t>;
  all["ld.32"] = load<uint32_t>;
  all["ld.64"] = load<uint64_t>;
  all["st.8"] = store<uint8_t>;
  all["st.16"] = store<uint16_t>;
  all["st.32"] = store<uint32_t>;
  all["st.64"] = store<uint64_t>;
  all["atom.min.u64"] = atomic_minimum;
  all["ldmatrix"] = load_matrices;
  all["stmatrix"] = store_matrices;
  all["cp.async"] = start_copy;
  all["cp.async.commit_group"] = [](Warp& warp, const Instruction&, Mask) { warp.copies.commit(); };
  all["cp.async.wait_group"] = [](Warp& warp, const Instruction& instruction, Mask) {
    warp.wait_for_copies(warp.input(instruction, 0).lane[0]);
  };
}

}  // namespace emulator
