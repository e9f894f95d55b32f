// The bundle that launch/toolchain.py links into an adapter's library.
#pragma once

#include "runtime/program.h"

extern "C" const char mixq_bundle[], mixq_bundle_end[];

namespace mixq {

// They are never destroyed, since a host's sessions and engines may outlive static objects.
inline Kernels& linked_kernels() {
  static Kernels& kernels = *new Kernels(std::string_view(mixq_bundle, mixq_bundle_end - mixq_bundle));
  return kernels;
}

}  // namespace mixq
