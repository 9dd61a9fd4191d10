// What Python asks before it registers any handler.

#include "simd.h"
#include "xla/ffi/api/c_api.h"

// Equals _INTERFACE in gradkit/_native/__init__.py. Raise both when a handler's arguments change.
GRADKIT_EXPORT int gradkit_interface() { return 4; }
GRADKIT_EXPORT int gradkit_ffi_major() { return XLA_FFI_API_MAJOR; }
GRADKIT_EXPORT int gradkit_ffi_minor() { return XLA_FFI_API_MINOR; }
GRADKIT_EXPORT int gradkit_vector_bytes() { return gradkit::VectorBytes(); }
