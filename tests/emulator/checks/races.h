// The rules for accesses to global and to shared memory. Each throws a Fault where its rule is broken.
#pragma once

#include <cstring>

#include "checks/fault.h"
#include "checks/shadow.h"

namespace emulator {

// One allocation in global memory, or a block's shared memory, with the history of its bytes.
class WatchedMemory {
 public:
  WatchedMemory(uint8_t* data, uint64_t size, bool is_shared, const Ordering& ordering)
      : data_(data), size_(size), is_shared_(is_shared), ordering_(&ordering), shadow_(size) {}

  uint8_t* data() const { return data_; }
  uint64_t size() const { return size_; }

  const uint8_t* read(uint64_t offset, uint32_t bytes, Access reader) {
    shadow_.visit(offset, bytes, [&](History& history, uint32_t, uint32_t) {
      check_read(history, reader);
      add_reader(history, reader);
    });
    return data_ + offset;
  }

  // Where a tile is smaller than the block, Triton lets several threads store one value by one instruction.
  void write(uint64_t offset, uint32_t bytes, const uint8_t* values, Access writer) {
    shadow_.visit(offset, bytes, [&](History& history, uint32_t first, uint32_t count) {
      if (ordering_->is_concurrent(history.write, writer) && history.write.instruction == writer.instruction &&
          !memcmp(data_ + offset + first, values + first, count)) {
        history.write = {};
      }
      check_write(history, writer);
      history = {.write = writer, .read = {}, .write_needs_fence = true};
    });
    shadow_.join(offset, bytes);
    memcpy(data_ + offset, values, bytes);
  }

  // From its start until its thread has waited for it, a cp.async may write at any moment.
  void start_copy(uint64_t offset, uint32_t bytes, Access writer) {
    shadow_.visit(offset, bytes, [&](History& history, uint32_t, uint32_t) {
      check_write(history, writer);
      history = {.write = writer, .read = {}, .copy_is_in_flight = true};
    });
    shadow_.join(offset, bytes);
  }

  // Triton puts no proxy fence between a cp.async and the wgmma that reads it, in any kernel. So none is asked for.
  void finish_copy(uint64_t offset, uint32_t bytes, const uint8_t* values) {
    shadow_.visit(offset, bytes, [&](History& history, uint32_t, uint32_t) {
      history.write.time = ordering_->now();
      history.copy_is_in_flight = false;
    });
    memcpy(data_ + offset, values, bytes);
  }

  // From its start until its warp has waited for it, a wgmma may read at any moment.
  const uint8_t* start_product_read(uint64_t offset, uint32_t bytes, Access reader) {
    shadow_.visit(offset, bytes, [&](History& history, uint32_t, uint32_t) {
      check_read(history, reader);
      if (history.write_needs_fence && !ordering_->is_fenced(history.write, reader.warp)) {
        fail("a wgmma reads a store with no proxy fence between them", reader, history.write);
      }
      ++history.products_reading;
      add_reader(history, reader);
    });
    return data_ + offset;
  }

  void finish_product_read(uint64_t offset, uint32_t bytes, Access reader) {
    shadow_.visit(offset, bytes, [&](History& history, uint32_t, uint32_t) {
      --history.products_reading;
      add_reader(history, reader);
    });
  }

 private:
  [[noreturn]] static void fail(const char* what, Access present, Access earlier) {
    const int lane = present.lane == kSeveralLanes ? 0 : present.lane;
    throw Fault{what, lane, earlier.time ? int32_t(earlier.instruction) : -1};
  }

  bool races(Access earlier, Access present) const {
    return ordering_->is_concurrent(earlier, present) || (!is_shared_ && ordering_->is_of_an_earlier_block(earlier));
  }

  void check_read(const History& history, Access reader) const {
    if (history.copy_is_in_flight) fail("race: a read of a copy that is in flight", reader, history.write);
    if (races(history.write, reader)) fail("race: a read after a write", reader, history.write);
    if (is_shared_ && !ordering_->is_of_this_block(history.write)) {
      fail("a read of unwritten shared memory", reader, {});
    }
  }

  void check_write(const History& history, Access writer) const {
    if (history.copy_is_in_flight) fail("race: a write to a copy that is in flight", writer, history.write);
    if (history.products_reading) fail("race: a write to what a wgmma still reads", writer, history.read);
    if (races(history.write, writer)) fail("race: two writers", writer, history.write);
    if (races(history.read, writer)) fail("race: a write after a read", writer, history.read);
  }

  void add_reader(History& history, Access reader) const {
    if (!is_shared_ && ordering_->is_of_an_earlier_block(history.read)) return;  // Any write now races with that one.
    if (ordering_->is_concurrent(history.read, reader)) {
      reader.lane = kSeveralLanes;
      if (history.read.warp != reader.warp) reader.warp = kSeveralWarps;
    }
    history.read = reader;
  }

  uint8_t* data_;
  uint64_t size_;
  bool is_shared_;
  const Ordering* ordering_;
  Shadow shadow_;
};

}  // namespace emulator
