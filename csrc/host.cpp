// The host build: a Team is one thread, and threads divide the sequences between them.
#include <future>
#include <vector>

#include "runners.h"

namespace mlmfast {
namespace {

struct SingleThread {
  static constexpr int32_t rank() { return 0; }
  static constexpr int32_t size() { return 1; }
  static void sync() {}
  static int32_t max(int32_t value) { return value; }
  static int32_t exclusive_sum(int32_t value, int32_t& total) {
    total = value;
    return 0;
  }
};

struct HostRunner {
  int threads;

  template <class Stage>
  void operator()(const Stage& stage, int64_t teams) const {
    const int64_t shares = larger(1, smaller(threads, teams));
    const auto work = [&](int64_t share) {
      const Stage own = stage;  // A local copy cannot alias the outputs, so its fields stay in registers.
      SingleThread team;
      for (int64_t index = teams * share / shares; index < teams * (share + 1) / shares; ++index) {
        own(team, int32_t(index));
      }
    };
    std::vector<std::future<void>> others;  // Their destructors wait for them.
    for (int64_t share = 1; share < shares; ++share) others.push_back(std::async(std::launch::async, work, share));
    work(0);
  }
};

}  // namespace

template <class Job>
void run_on_host(const Job& job, int threads) {
  run(HostRunner{threads}, job);
}

template void run_on_host(const Sample&, int);
template void run_on_host(const Pack&, int);
template void run_on_host(const CheckLayout&, int);

}  // namespace mlmfast
