// What has happened to each byte of a piece of memory during one launch.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "checks/ordering.h"

namespace emulator {

struct History {
  Access write;  // the last
  Access read;   // Stands for all that no barrier has yet ordered.
  uint16_t products_reading;
  bool copy_is_in_flight;
  bool write_needs_fence;
};

// Most accesses are 16 aligned bytes, which share one History until a narrower access splits them.
class Shadow {
 public:
  // Pages of zeros cost nothing until they are touched, and a launch may read three rows of a large table.
  explicit Shadow(uint64_t bytes) : chunks_(static_cast<Chunk*>(calloc(bytes / kChunkBytes + 1, sizeof(Chunk))), free) {
    if (!chunks_) throw std::bad_alloc();
  }

  // Calls `visit(history, first byte, bytes)` for the parts of an aligned access of up to 16 bytes.
  template <class Visit>
  void visit(uint64_t offset, uint32_t bytes, const Visit& visit) {
    Chunk& chunk = chunks_[offset / kChunkBytes];
    if (bytes == kChunkBytes && !chunk.is_split) return visit(chunk.whole, 0, bytes);
    if (!chunk.is_split || chunk.part_bytes > bytes) split(chunk, bytes);
    History* part = &parts_[chunk.first_part + (offset % kChunkBytes >> __builtin_ctz(chunk.part_bytes))];
    for (uint32_t first = 0; first < bytes; first += chunk.part_bytes) visit(*part++, first, chunk.part_bytes);
  }

  // After a write, all bytes that it covered have one history again.
  void join(uint64_t offset, uint32_t bytes) {
    Chunk& chunk = chunks_[offset / kChunkBytes];
    if (bytes < kChunkBytes || !chunk.is_split) return;
    chunk.whole = parts_[chunk.first_part];
    chunk.is_split = false;
  }

 private:
  static constexpr uint32_t kChunkBytes = 16;

  struct Chunk {
    History whole;
    uint32_t first_part;  // A joined chunk keeps its parts for the next split.
    uint8_t part_bytes;   // 0 until it has some.
    bool is_split;
  };

  void split(Chunk& chunk, uint32_t bytes) {
    const Chunk before = chunk;
    if (chunk.part_bytes == 0 || chunk.part_bytes > bytes) {
      chunk.first_part = parts_.size();
      chunk.part_bytes = bytes;
      parts_.resize(parts_.size() + kChunkBytes / bytes);
    }
    for (uint32_t first = 0, part = chunk.first_part; first < kChunkBytes; first += chunk.part_bytes, ++part) {
      parts_[part] = before.is_split ? parts_[before.first_part + first / before.part_bytes] : before.whole;
    }
    chunk.is_split = true;
  }

  std::unique_ptr<Chunk[], decltype(&free)> chunks_;
  std::vector<History> parts_;
};

}  // namespace emulator
