// Activations and their slopes, for one GPU value or one CPU vector.
//
// `Math` supplies the value type `Value`, its element type `Real`, and exp2, reciprocal and (for
// float64) erfc.
#pragma once

#include <type_traits>

#include "common/portable.h"

namespace jaxnorm {

// The numbers are part of the FFI targets' attributes.
enum class Activation : int32_t {
  kNone = 0,
  kRelu = 1,
  kSilu = 2,
  kGelu = 3,
  kGeluExact = 4,
  kSigmoid = 5,
  kSquaredRelu = 6,
  kLast = kSquaredRelu,
};

template <typename Math>
struct Activations {
  using Value = typename Math::Value;
  using Real = typename Math::Real;

  struct Identity {
    JAXNORM_INLINE static Value value(Value z) { return z; }
    JAXNORM_INLINE static Value pull_back(Value, Value cotangent) { return cotangent; }
  };

  struct Relu {
    JAXNORM_INLINE static Value value(Value z) { return z <= 0 ? Value{} : z; }  // Keeps NaN.
    JAXNORM_INLINE static Value pull_back(Value z, Value cotangent) {
      return z > 0 ? cotangent : Value{};
    }
  };

  struct Silu {
    JAXNORM_INLINE static Value value(Value z) { return z * sigmoid_of_log2(z * kLog2E); }
    JAXNORM_INLINE static Value pull_back(Value z, Value cotangent) {
      const Value gate = sigmoid_of_log2(z * kLog2E);
      return cotangent * (gate + gate * (z - z * gate));
    }
  };

  // z (1 + tanh u) / 2 is z sigmoid(2u), which does not cancel for negative z.
  struct Gelu {
    static constexpr Real kLinear = 1.5957691216057308;  // 2 sqrt(2 / pi)
    static constexpr Real kCubic = 0.044715 * 1.5957691216057308;

    JAXNORM_INLINE static Value gate(Value z) {
      return sigmoid_of_log2(z * (z * z * (kCubic * kLog2E) + kLinear * kLog2E));
    }
    JAXNORM_INLINE static Value value(Value z) { return z * gate(z); }
    JAXNORM_INLINE static Value pull_back(Value z, Value cotangent) {
      // Where z² overflows, `bell` is 0 and meets z first, so that no 0 * inf is formed.
      const Value open = gate(z), bell = (open - open * open) * z;
      return cotangent * ((open + bell * kLinear) + (bell * z) * (z * (3 * kCubic)));
    }
  };

  struct GeluExact {
    JAXNORM_INLINE static Value value(Value z) { return z * normal_cdf(z, gaussian(z)); }
    JAXNORM_INLINE static Value pull_back(Value z, Value cotangent) {
      constexpr Real kDensityAtZero = 0.3989422804014327;
      const Value bell = gaussian(z);
      return cotangent * (normal_cdf(z, bell) + z * bell * kDensityAtZero);
    }
  };

  struct Sigmoid {
    JAXNORM_INLINE static Value value(Value z) { return sigmoid_of_log2(z * kLog2E); }
    // The slope is even in z. On the negative side, 1 - sigmoid does not cancel.
    JAXNORM_INLINE static Value pull_back(Value z, Value cotangent) {
      const Value low = value(z < 0 ? z : -z);
      return cotangent * (low - low * low);
    }
  };

  struct SquaredRelu {
    JAXNORM_INLINE static Value value(Value z) { return Relu::value(z) * Relu::value(z); }
    JAXNORM_INLINE static Value pull_back(Value z, Value cotangent) {
      return Relu::pull_back(z, 2 * (z * cotangent));
    }
  };

  // Calls `body` with the activation as a type, so that the choice stays outside its loops.
  template <typename Body>
  JAXNORM_INLINE static void with(Activation activation, Body body) {
    switch (activation) {
      case Activation::kNone:
        return body(Identity{});
      case Activation::kRelu:
        return body(Relu{});
      case Activation::kSilu:
        return body(Silu{});
      case Activation::kGelu:
        return body(Gelu{});
      case Activation::kGeluExact:
        return body(GeluExact{});
      case Activation::kSigmoid:
        return body(Sigmoid{});
      case Activation::kSquaredRelu:
        return body(SquaredRelu{});
    }
  }

 private:
  static constexpr Real kLog2E = jaxnorm::kLog2E<Real>;

  JAXNORM_INLINE static Value sigmoid_of_log2(Value t) {
    return Math::reciprocal(Math::exp2(-t) + 1);
  }

  JAXNORM_INLINE static Value gaussian(Value z) { return Math::exp2(z * z * (-kLog2E / 2)); }

  JAXNORM_INLINE static Value normal_cdf(Value z, Value bell) {
    if constexpr (std::is_same_v<Real, double>) {
      return Math::erfc(z * -0.7071067811865476) / 2;
    } else {
      // The tail is t P(t) exp(-z² / 2). P is a minimax fit on |z| <= 14, good to 1.5e-7.
      const Value t = Math::reciprocal((z < 0 ? -z : z) * 0.35f + 1);
      Value p = t * -0.029146336f + 0.143973231f;
      p = ((p * t - 0.255716383f) * t + 0.159175262f) * t - 0.0231095981f;
      p = ((p * t + 0.105507456f) * t + 0.119833127f) * t + 0.139861822f;
      const Value tail = (p * t + 0.139621407f) * t * bell;
      return z < 0 ? tail : 1 - tail;
    }
  }
};

}  // namespace jaxnorm
