// A CPU build of torch cannot even make fake CUDA tensors until some guard is registered for that device.
#include <c10/core/impl/DeviceGuardImplInterface.h>

using IdleCudaGuard = c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, IdleCudaGuard);
