// Faults planted under the real kernels. Each case must fail, as CMakeLists.txt says.
#include "cuda/launch.hpp"
#include "device.hpp"

namespace {

using namespace cases;

void run_with(const emulator::Settings& fault) {
  const Emulating faulty(fault);
  expect_all({DYT_TANH, DYT_FLOAT32, {40, 128, 1}});
}

DYT_CASE(PlantedLostBlock) { run_with({.drop_a_block = true}); }
DYT_CASE(PlantedDivergentBarrier) { run_with({.one_thread_skips_barriers = true}); }
DYT_CASE(PlantedMissingBarrier) { run_with({.skip_barriers = true}); }

// Only the kernel touches this output, so the sanitizer's report is of the kernel.
void write_a_row(std::int64_t bytes, std::int64_t start) {
  Problem problem{DYT_TANH, DYT_FLOAT32, {1, 8, 1}};
  OnDevice device{problem};
  const Memory y(bytes);
  const dyt::cuda::Work work{device.layer(),
                             dyt::cuda::tile(problem.shape, 4, 1),
                             device.x.in(8),
                             {},
                             {y.at(start), 8, DYT_FLOAT32},
                             {},
                             {},
                             {sizeof(dyt_form), 0, 0, 1, 0, 0}};
  dyt::cuda::launch(dyt::cuda::kForward, work, {});
}

DYT_CASE(PlantedOverrun) { write_a_row(28, 0); }
DYT_CASE(PlantedMisalignedStore) { write_a_row(36, 4); }

}  // namespace
