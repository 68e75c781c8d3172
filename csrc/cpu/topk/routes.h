// The names by which tests and profiles see which way a selection went.
#pragma once

#include "common/score.h"

namespace gsl::cpu {

// The routes of select.h. The last three say how a route's scan went: with each pair scored
// once for both its rows, with the keys shared among threads, or again for a screen's unsettled
// rows.
GSL_ENUM(Route, kCsr, kAdditive, kTree, kNonzeros, kInt8Screen, kInt16Screen, kFloat32Screen,
         kFewQueries, kExact, kTriangle, kSplitKeys, kUnsettled)

}  // namespace gsl::cpu
