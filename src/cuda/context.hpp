// The calling thread's CUDA context, which only the driver's API can read without making one.
// Call these after a call of the runtime has succeeded, and so has loaded the driver.
#pragma once

namespace dyt::cuda {

// Null if the thread has none.
void* current_context();
void set_current_context(void* context);

}  // namespace dyt::cuda
