#include "threads.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <new>
#include <vector>

namespace mlmfast::cpu {
namespace {

constexpr int64_t kLineFloats = 16;
constexpr std::align_val_t kLineAlignment{kLineFloats * sizeof(float)};

std::atomic<OpenMpParallel> openmp_parallel{nullptr};

struct Team {
  Task task;
  const void* context;
  int64_t count;
  float* scratch;
  int64_t scratch_floats;
  std::atomic<int64_t> next_task{0};
  std::atomic<int64_t> next_member{0};
};

void work(void* shared) {
  Team& team = *static_cast<Team*>(shared);
  float* const scratch = team.scratch + team.next_member++ * team.scratch_floats;
  for (int64_t index = team.next_task++; index < team.count; index = team.next_task++) {
    team.task(team.context, index, scratch);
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
  Team team{task, context, count, scratch.data, whole_lines};

  if (members == 1) {
    work(&team);
  } else if (const OpenMpParallel parallel = openmp_parallel) {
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
