#pragma once

#include <functional>

#include "op.h"

namespace baton {

// The length of the longest message that any rank has posted.
using MessageFloats = std::function<size_t(const Batch&)>;

// Waits at the group's barrier, and then runs `reading`, if there is one, on the ranks' messages.
OpPointer make_barrier(OpContext&, LinkPointer, MessageFloats, OpPointer reading);

void require_room(const OpContext&, const GroupLink&, const Tensor& rows, size_t row_floats);

}  // namespace baton
