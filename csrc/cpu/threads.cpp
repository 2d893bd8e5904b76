#include "threads.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <new>
#include <thread>
#include <vector>

namespace mlmfast::cpu {
namespace {

constexpr int64_t kLineFloats = 16;
constexpr std::align_val_t kLineAlignment{kLineFloats * sizeof(float)};

std::atomic<OpenMpParallel> openmp_parallel{nullptr};

// Adjacent tasks, which one thread starts on. Whoever has finished its own takes from the others'.
struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t end;
};

struct Team {
  Task task;
  const void* context;
  std::vector<Share> shares;
  float* scratch;
  int64_t scratch_floats;
  std::thread::id caller = std::this_thread::get_id();
  std::atomic<int64_t> next_member{0};
};

// It is the same in every kernel, so a thread mostly reads the rows that it wrote itself, from its own caches. The
// threads of one pool draw their tickets together. If two should still have one share, that only costs time.
size_t own_share(const Team& team) {
  static std::atomic<size_t> next_ticket{0};
  if (std::this_thread::get_id() == team.caller) return 0;
  thread_local const size_t ticket = next_ticket++;
  return 1 + ticket % (team.shares.size() - 1);
}

void work(void* shared) {
  Team& team = *static_cast<Team*>(shared);
  float* const scratch = team.scratch + team.next_member++ * team.scratch_floats;
  const size_t first = own_share(team), count = team.shares.size();
  for (size_t turn = 0; turn < count; ++turn) {
    Share& share = team.shares[(first + turn) % count];
    if (share.next >= share.end) continue;  // Only reading leaves the line in the others' caches.
    for (int64_t index = share.next++; index < share.end; index = share.next++) team.task(team.context, index, scratch);
  }
}

}  // namespace

Buffer::Buffer(int64_t floats) : data(static_cast<float*>(operator new(floats * sizeof(float), kLineAlignment))) {}
Buffer::~Buffer() { operator delete(data, kLineAlignment); }

void use_openmp(OpenMpParallel parallel) { openmp_parallel = parallel; }

void run_tasks(Task task, const void* context, int64_t count, int threads, int64_t scratch_floats) {
  // The team is one thread or all of them: libgomp ends the threads that a smaller team leaves out.
  const int members = count > 1 ? std::max(threads, 1) : 1;
  const int64_t whole_lines = (scratch_floats + kLineFloats - 1) / kLineFloats * kLineFloats;
  const Buffer scratch(members * whole_lines);  // Made here, because an exception cannot leave an OpenMP region.
  if (members == 1) {
    for (int64_t index = 0; index < count; ++index) task(context, index, scratch.data);
    return;
  }

  Team team{task, context, std::vector<Share>(members), scratch.data, whole_lines};
  for (int member = 0; member < members; ++member) {
    team.shares[member].next = count * member / members;
    team.shares[member].end = count * (member + 1) / members;
  }

  if (const OpenMpParallel parallel = openmp_parallel) {
    parallel(work, &team, members, 0);
  } else {
    std::vector<std::future<void>> others;  // Their destructors wait for them.
    for (int64_t member = 1; member < std::min<int64_t>(members, count); ++member) {
      others.push_back(std::async(std::launch::async, work, &team));
    }
    work(&team);
  }
}

}  // namespace mlmfast::cpu
