// Decodes one strip and step of a packed weight, exactly as qlinear/weight.py does. docs/layout.md has the layouts.
//
// In each of them, a channel's run of 64 columns lies in 64 adjacent bytes. Those are read as two vectors of words,
// and each gives four vectors of weights. x is put in that order, so no weight is ever shuffled.
#pragma once

#include "cpu/vectors.h"

namespace qlinear::cpu {
namespace {

constexpr int kRunVectors = kRunColumns / kLanes;
using PerChannel = float[kStripChannels];

struct Run {
  Floats steps[kRunVectors];  // code minus zero point
  Floats scales;
};

// For the same place in the next tile. A tile jumps about too much for the CPU to foresee it.
QLINEAR_INLINE void prefetch(const uint8_t* data) { __builtin_prefetch(data, 0, /*into L2*/ 2); }

// The column at a place of a decoded run.
inline int column_at(const Weight& weight, int place) {
  const int lane = place % kLanes, byte = place / kLanes % 4, part = place / (4 * kLanes);
  if (!weight.tiled) return 32 * part + 16 * (byte % 2) + 2 * lane + byte / 2;
  const int within_slice = weight.type == DType::kInt8 ? byte / 2 * 8 + byte % 2 : byte % 2 * 8 + byte / 2;
  return 16 * (lane % 4) + 2 * (2 * part + lane / 4) + within_slice;
}

template <typename Decode>
QLINEAR_INLINE void decode_run(const uint8_t* bytes, Run& run, Decode decode) {
#pragma GCC unroll 8
  for (int i = 0; i < kRunVectors; ++i) run.steps[i] = decode(load<Words>(bytes + i / 4 * sizeof(Words)), i % 4);
}

// Returns the end of what it has read.
QLINEAR_INLINE const uint8_t* read_channels(const uint8_t* data, DType type, PerChannel& values) {
  const auto read = [&](auto stored, auto widen) {
    for (int i = 0; i < kStripChannels; ++i) values[i] = widen(load<decltype(stored)>(data + i * sizeof stored));
    return data + kStripChannels * sizeof stored;
  };
  switch (type) {
    case DType::kFloat32: return read(float(), [](float value) { return value; });
    case DType::kBFloat16: return read(uint16_t(), [](uint32_t bits) { return bits_as<float>(bits << 16); });
    case DType::kFloat16:
      return read(uint16_t(), [](uint32_t bits) { return widened<10, 15, float>(bits << 16, bits & 0x7fffu); });
    default: return read(int8_t(), [](int8_t value) { return float(value); });
  }
}

// In a tiled run, a lane's slice of 16 columns is its number modulo 4.
QLINEAR_INLINE Floats by_slice(float first, float second, float third, float fourth) {
  constexpr Ints kSlices = {0, 1, 2, 3, 0, 1, 2, 3};
  const Floats zero = {};
  return kSlices < 2 ? (kSlices == 0 ? first - zero : second - zero) : (kSlices == 2 ? third - zero : fourth - zero);
}

template <int kBits>
class Tiled {
 protected:
  static constexpr int kBlockBytes = kStripChannels * kStepColumns * kBits / 8;

  Tiled(const Weight& weight, int64_t strip, int64_t step)
      : codes_(weight.codes + step * weight.code_stride + strip * kBlockBytes),
        records_(weight.groups + (step >> weight.span_shift) * weight.group_stride +
                 strip * weight.records * weight.record_bytes) {
    const int bytes = weight.records * weight.record_bytes;
    for (int at = 0; at < bytes; at += 64) prefetch(records_ + kTileChannels / kStripChannels * bytes + at);
  }

  QLINEAR_INLINE const uint8_t* run_of(int half, int channel) const {
    const uint8_t* run = codes_ + half * (kBlockBytes / 2) + (kBits == 8) * (channel % 2) * 512 + channel / 2 * 64;
    prefetch(run + kTileChannels / kStripChannels * kBlockBytes);
    return run;
  }

  const uint8_t* codes_;
  const uint8_t* records_;
};

template <int kBits, bool kHasZeros>
class IntegerBlock : Tiled<kBits> {
 public:
  QLINEAR_INLINE IntegerBlock(const Weight& weight, int64_t strip, int64_t step)
      : Tiled<kBits>(weight, strip, step), groups_(weight.records) {
    for (int group = 0; group < groups_; ++group) {
      const uint8_t* record = this->records_ + group * weight.record_bytes;
      record = read_channels(record, weight.scale_type, scales_[group]);
      if (kHasZeros) read_channels(record, weight.zero_type, zeros_[group]);
    }
  }

  template <int kOdd>
  QLINEAR_INLINE void decode(int half, int channel, Run& run) const {
    const int first = half * groups_ / 2, second = (2 * half + 1) * groups_ / 4;
    const auto spread = [&](const PerChannel* values) {
      return by_slice(values[first][channel], values[first][channel], values[second][channel], values[second][channel]);
    };
    run.scales = spread(scales_);
    const Floats zeros = kHasZeros ? spread(zeros_) : Floats{};
    decode_run(this->run_of(half, channel), run, [&](Words words, int byte) {
      // Flipping its top bit makes a stored code a signed one, which the second shift extends.
      const Words flipped = words ^ (kBits == 4 ? 0x88888888u : 0x80808080u);
      const Ints codes = Ints(flipped << (32 - kBits - 8 * byte - (kBits == 4) * 4 * kOdd)) >> (32 - kBits);
      return __builtin_convertvector(codes, Floats) - zeros;
    });
  }

 private:
  int groups_;
  PerChannel scales_[4], zeros_[4];
};

class Fp4Block : Tiled<4> {
 public:
  QLINEAR_INLINE Fp4Block(const Weight& weight, int64_t strip, int64_t step)
      : Tiled(weight, strip, step), groups_(2 * weight.records) {
    const auto factors = load<Factors>(weight.factors + strip * sizeof(Factors));
    for (int group = 0; group < groups_; ++group) {
      const uint8_t* record = records_ + group / 2 * weight.record_bytes;
      const auto read = [&](auto scale_of) {
        for (int i = 0; i < kStripChannels; ++i)
          scales_[group][i] = scale_of(uint32_t(load<uint16_t>(record + 2 * i) >> group % 2 * 8 & 255), factors.of[i]);
      };
      if (weight.type == DType::kNvfp4) {
        read([](uint32_t stored, float factor) {
          return widened<3, 7, float>(stored << 24, stored & 0x7fu) * (factor < 0 ? 1.f : factor) /
                 (factor < 0 ? -factor : 1.f);
        });
      } else {
        read([](uint32_t stored, float largest) {
          const int exponent = int(stored + (bits_as<uint32_t>(largest) >> 23)) - 254;
          return bits_as<float>(exponent > 0 ? exponent << 23 : 1 << 22);
        });
      }
    }
  }

  template <int kOdd>
  QLINEAR_INLINE void decode(int half, int channel, Run& run) const {
    const auto of = [&](int slice) { return scales_[(4 * half + slice) * groups_ / 8][channel]; };
    run.scales = by_slice(of(0), of(1), of(2), of(3));
    decode_run(run_of(half, channel), run, [&](Words words, int byte) {
      constexpr int kSigns[] = {15, 12, 14, 13}, kMagnitudes[] = {6, 3, 0, 9};
      const int code = 2 * (byte % 2) + kOdd, start = 16 * (byte / 2);
      const Words sign = words << (31 - start - kSigns[code]), magnitude = words >> (start + kMagnitudes[code]) & 7u;
      return widened<1, 1, Floats>(sign, magnitude);
    });
  }

 private:
  struct Factors {
    PerChannel of;
  };

  int groups_;
  PerChannel scales_[8];
};

template <DType kType>
class PlainBlock {
 public:
  QLINEAR_INLINE PlainBlock(const Weight& weight, int64_t strip, int64_t step)
      : codes_(weight.codes + strip * kStripChannels * weight.code_stride + step * kStepColumns),
        stride_(weight.code_stride),
        bytes_left_(stride_ - step * kStepColumns),
        last_(std::min<int64_t>(kStripChannels, weight.n - strip * kStripChannels) - 1) {
    const auto scale_of = [&](int channel) {
      const uint32_t block = uint32_t(strip * kStripChannels + std::min(channel, last_)) / uint32_t(weight.block_rows);
      const float scale = load<float>(weight.groups + block * weight.group_stride + 4 * (step >> weight.span_shift));
      return kType == DType::kE4m3 ? 256 * scale : scale;
    };
    const float first = scale_of(0);
    const bool is_shared = weight.block_rows % kStripChannels == 0;
    for (int i = 0; i < kStripChannels; ++i) scales_[i] = is_shared ? first : scale_of(i);
  }

  template <int>
  QLINEAR_INLINE void decode(int half, int channel, Run& run) const {
    const uint8_t* bytes = codes_ + std::min(channel, last_) * stride_ + half * kRunColumns;
    prefetch(bytes + kTileChannels * stride_);
    uint8_t padded[kRunColumns];
    if (const int64_t left = bytes_left_ - half * kRunColumns; __builtin_expect(left < kRunColumns, false)) {
      for (int at = 0; at < kRunColumns; at += 16) std::memcpy(padded + at, at < left ? bytes + at : kZeros, 16);
      bytes = padded;
    }
    // One place lower, an e4m3 code's bits are those of a float16 that is 256 times smaller.
    run.scales = scales_[channel] - Floats{};
    decode_run(bytes, run, [](Words words, int byte) {
      const DoubleShorts on_top = DoubleShorts(byte < 2 ? words << 8 & 0xff00ff00u : words);
      const DoubleShorts both = kType == DType::kE4m3 ? on_top >> 1 & int16_t(0xbf80) : on_top >> 8;
      const Shorts codes = load<Shorts>(reinterpret_cast<const char*>(&both) + byte % 2 * sizeof(Shorts));
      return kType == DType::kE4m3 ? from_halves(codes)
                                   : __builtin_convertvector(__builtin_convertvector(codes, Ints), Floats);
    });
  }

 private:
  static constexpr uint8_t kZeros[16] = {};

  const uint8_t* codes_;
  int64_t stride_, bytes_left_;  // of each row, which is padded to 16
  int last_;                     // channel
  PerChannel scales_;
};

}  // namespace
}  // namespace qlinear::cpu
