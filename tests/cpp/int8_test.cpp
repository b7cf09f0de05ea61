// The layer from int8 to int8: its table against the formula, and the lookup against indexing.
#include <numeric>

#include "oracle.hpp"

namespace {

using namespace oracle;
using Bytes = std::vector<std::int8_t>;

DYT_ON_EVERY_BACKEND(Int8);

Bytes every_byte() {
  Bytes bytes(256);
  std::iota(bytes.begin(), bytes.end(), -128);
  return bytes;
}

TEST_P(Int8, EveryInputGivesTheRoundedFormula) {
  std::mt19937 random(1);
  const auto between = [&](float low, float high) {
    return std::uniform_real_distribution<float>(low, high)(random);
  };
  const Bytes x = every_byte();
  Bytes y(x.size());
  for (int trial = 0; trial < 100; ++trial) {
    const dyt_squash which = trial % DYT_SQUASH_COUNT;
    const dyt::Layer<> layer{.alpha = between(-2, 2),
                             .squash = static_cast<dyt::Squash>(which),
                             .shift = trial % 2 == 0 ? 0 : between(-1, 1)};
    const dyt::Quantization in{std::exp2(between(-8, 0)), x[random() % 256]};
    const dyt::Quantization out{std::exp2(between(-9, -5)), x[random() % 256]};
    dyt::int8_forward(dyt::make_int8_table(layer, in, out), x, y);
    for (int i = 0; i < 256; ++i) {
      const long double u = 1.0L * layer.alpha * in.scale * (x[i] - in.zero_point) + layer.shift;
      const long rounded = std::lrint(squash(which, u) / out.scale) + out.zero_point;
      ASSERT_EQ(y[i], std::clamp(rounded, -128L, 127L)) << "trial " << trial << ", input " << +x[i];
    }
  }
}

TEST_P(Int8, TiesRoundToEvenBeforeTheZeroPointIsAdded) {
  const dyt::Layer<> half{.alpha = 0.5F, .squash = dyt::Squash::hardtanh};
  Bytes bytes{-3, -1, 1, 3, 5};
  dyt::int8_forward(dyt::make_int8_table(half, {0x1p-6F, 0}, {0x1p-6F, 1}), bytes, bytes);
  EXPECT_EQ(bytes, (Bytes{-1, 1, 1, 3, 3}));
}

// The last length is written past the cache. Both ends are misaligned, with a guard beside them.
TEST_P(Int8, AnyTableIsLookedUpAtAnyLengthOnAnyThreads) {
  std::mt19937 random(2);
  Bytes values = every_byte();
  std::ranges::shuffle(values, random);
  dyt::Int8Table table{};
  std::ranges::copy(values, table.values);
  const dyt::ThreadPool pool(3);
  for (const std::size_t count : {0, 1, 15, 16, 33, 63, 64, 129, 4099, 300007, (16 << 20) + 77}) {
    constexpr std::size_t kPeriod = 4099;
    Bytes x(count + 1);
    Bytes expected(count + 2, 7);
    for (std::size_t i = 1; i <= std::min(count, kPeriod); ++i) {
      x[i] = static_cast<std::int8_t>(random());
      expected[i] = values[static_cast<std::uint8_t>(x[i])];
    }
    for (std::size_t done = kPeriod; done < count; done += kPeriod) {
      for (Bytes* bytes : {&x, &expected}) {
        std::memcpy(&(*bytes)[done + 1], &(*bytes)[1], std::min(kPeriod, count - done));
      }
    }
    Bytes y(count + 2, 7);
    dyt::int8_forward(table, std::span(x).subspan(1), std::span(y).subspan(1, count),
                      pool.executor());
    EXPECT_TRUE(y == expected) << count;
  }
}

template <class Call>
void expect_rejected(const char* words, const Call& call) {
  EXPECT_THROW(call(), std::invalid_argument) << words;
  EXPECT_NE(std::string(dyt_last_error()).find(words), std::string::npos) << dyt_last_error();
}

TEST(Int8Arguments, EachFaultIsNamed) {
  const float ones[2] = {1, 1};
  const auto make = [](dyt::Layer<> layer, dyt::Quantization x, dyt::Quantization y) {
    return [=] { dyt::make_int8_table(layer, x, y); };
  };
  expect_rejected("fold them away", make({.weight = ones}, {1, 0}, {1, 0}));
  expect_rejected("fold them away", make({.bias = ones}, {1, 0}, {1, 0}));
  expect_rejected("alpha must be finite", make({.alpha = NAN}, {1, 0}, {1, 0}));
  expect_rejected("shift must be finite", make({.shift = INFINITY}, {1, 0}, {1, 0}));
  expect_rejected("scale of x", make({}, {0, 0}, {1, 0}));
  expect_rejected("scale of y", make({}, {1, 0}, {NAN, 0}));
  expect_rejected("zero point of y", make({}, {1, 0}, {1, 128}));

  dyt::Int8Table table{};
  const dyt_layer empty{};
  Bytes bytes(4);
  std::int8_t* x = bytes.data();
  const auto run = [](const dyt::Int8Table* of, int count, std::int8_t* from, std::int8_t* to) {
    return [=] { dyt::check(dyt_int8_forward(of, count, from, to, nullptr)); };
  };
  expect_rejected("alpha is NULL", [&] {
    dyt::check(dyt_int8_make_table(&empty, {1, 0}, {1, 0}, &table));
  });
  expect_rejected("table is NULL", run(nullptr, 4, x, x));
  expect_rejected("y is NULL", run(&table, 4, x, nullptr));
  expect_rejected("count must be", run(&table, -1, x, x));
  expect_rejected("y overlaps x", run(&table, 3, x, x + 1));
  expect_rejected("y overlaps table", run(&table, 4, x, table.values));
  EXPECT_THROW(dyt::int8_forward(table, bytes, std::span(x, 3)), std::invalid_argument);
}

}  // namespace
