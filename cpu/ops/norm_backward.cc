// Layer norm and RMS norm, backward.
#include "cpu/ops/norm_backward.h"
#include "cpu/ops/ops.h"

namespace jaxnorm::cpu {
namespace JAXNORM_ISA {
namespace {

template <typename Real>
void walk_rows(RowWalk<Real, 2>& walk, const NormBackward& norm) {
  pull_back_norm<Real>(walk, norm, bool{norm.dx},
                       [&](Tile tile, auto dx) { walk.write(norm.dx, tile, dx); });
}

}  // namespace
}  // namespace JAXNORM_ISA

template <>
void run<JAXNORM_ISA::kIsa>(const NormBackward& norm, Workspace workspace, const Threads& threads) {
  const Buffer inputs[] = {norm.x, norm.dy};
  const RowJob job{.layout = norm.layout,
                   .arithmetic = arithmetic_type(norm.x.dtype),
                   .inputs = inputs,
                   .sums = norm.sums,
                   .summaries = norm.dx ? 1 : 0};
  using namespace JAXNORM_ISA;
  run_rows<walk_rows<float>, walk_rows<double>>(norm, job, workspace, threads.keeping_subnormals());
}

}  // namespace jaxnorm::cpu
