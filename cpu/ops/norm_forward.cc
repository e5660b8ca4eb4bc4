// Layer norm and RMS norm, forward.
#include "cpu/ops/ops.h"
#include "cpu/ops/short_rows.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 1>& walk, const NormForward& norm) {
  Input<Real> xs(norm.x);
  ShortRows<Real> measure(walk.layout(), norm);
  normalize<Real>(walk, norm, xs, [&] { return measure(walk, xs); });
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const NormForward& norm, Workspace workspace, const Threads& threads) {
  const RowJob job{.layout = norm.layout,
                   .arithmetic = arithmetic_type(norm.x.dtype),
                   .inputs = {&norm.x, 1},
                   .sums = {},
                   .summaries = norm.summaries()};
  using namespace JAXNORM_ISA;
  run_rows<walk_rows<float>, walk_rows<double>>(norm, job, workspace, threads.keeping_subnormals());
}

}  // namespace jaxnorm::cpu
