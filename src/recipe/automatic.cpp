// The recipe `auto`: one rule for every width.
//
// A norm hands on a signal of rms 1 whatever it is given, and a DyT only if it starts so. The rule
// fixes two things for each layer: its level, the typical |alpha * x|, which must leave room for
// the stream to grow before the tanh saturates; and its output, the rms that it hands on. The
// weight is their ratio.
#include <algorithm>
#include <cmath>

#include "recipe/rules.hpp"

namespace dyt::detail {
namespace {

struct Aim {
  double level;
  double output;
};

constexpr double usual_weight_rms = 0.02;
// A table this large is torch's or T5's, whose layers are initialised to keep a signal's size.
constexpr double large_embedding_rms = 0.5;
// What PyTorch's default linear layer or convolution makes of standardised input.
constexpr double usual_signal_rms = 0.5;
// The first steps of training take a smaller input to about this size.
constexpr double least_rms = 0.25;
constexpr double shallow = 8;  // branches

// A language model's stream grows up to tenfold in its first steps, as it learns how common each
// token is. Once the final tanh saturates, no gradient gets back to undo that.
constexpr double roomy_level = 0.1;
// Branches that start at zero spare the stream that jump. They go with high rates, as under Muon,
// where it grows steadily instead, and the curve must bound what it hands on as a norm would.
constexpr double bounding_level = 0.3;

constexpr double most_lift = 4;
constexpr double calm_output = 1.4;

constexpr double query_key_level = 0.5;
constexpr double query_key_weight = 2.4;  // 1 / rms of tanh(0.5 z), for a normal z
constexpr double faintest_rms = 0.01;

// Each branch adds to the stream, and unrelated additions grow as the root of their number.
double growth(const Stream& stream) {
  return std::sqrt(std::max(static_cast<double>(stream.depth) / shallow, 1.0));
}

bool opens_branch(Role role) {
  return role == Role::attention || role == Role::mixer || role == Role::feed_forward;
}

// A new linear layer's gain grows with the width. The values for language models suit a width up to
// 512, and this is how far a wider one is from that.
double width_share(const Stream& stream) {
  if (!stream.reads_tokens || stream.embedding_rms >= large_embedding_rms) return 1;
  return std::min(512 / static_cast<double>(stream.width), 1.0);
}

// A branch that is handed more writes more, which compounds with depth until the final tanh
// saturates. So the deeper the stream, the sooner the curve must bound a branch's input.
double token_level(const Stream& stream, bool opens) {
  if (stream.zeroed_branches) return bounding_level;
  const double deep = roomy_level * static_cast<double>(stream.depth) / shallow;
  return opens ? std::clamp(deep, roomy_level, bounding_level) : roomy_level;
}

// Past the depth at which the level stops rising, the branches hand on less instead. Not T5's:
// that would leave its gradients a tenth of those behind its norms.
double branch_share(const Stream& stream) {
  constexpr double deep = shallow * bounding_level / roomy_level;
  const double depth = std::max(static_cast<double>(stream.depth), deep);
  const bool is_exempt = stream.zeroed_branches || stream.embedding_rms >= large_embedding_rms;
  return is_exempt ? 1 : std::sqrt(deep / depth);
}

// The rms of the embeddings. At 1 they would drown what a wide model's branches add, and give a
// tied head one large logit to unlearn.
double first_rms(const Stream& stream) { return std::max(width_share(stream), least_rms); }

// A wide gated block squares each token's size, and no norm stops that from compounding, so it gets
// less. Attention does not: its logits would stay flat. The head's cut is in its weight, since it
// learns too slowly with a small alpha.
double token_output(const Stream& stream, Role role) {
  const double share = std::sqrt(first_rms(stream));
  if (role == Role::final) return 1.2 * std::sqrt(share);
  return opens_branch(role) ? branch_share(stream) * (role == Role::feed_forward ? share : 1) : 1;
}

// A norm lifts the faint tokens of a picture or a sound, a class token above all, far more than
// the mean one. A larger output stands in for that. It falls with the width as the next layer's
// gain rises, or attention would start sharp.
double lift(const Stream& stream) {
  return std::clamp(32 / std::sqrt(static_cast<double>(stream.width)), 1.0, most_lift);
}

// It also enlarges each branch's first steps. Those pull partly one way, and would saturate a
// deep stream, so the branches share it. A share of 1 / depth would slow their learning too much.
// A wide model's branches learn too slowly on their share of its smaller lift, so they get as much
// as a narrow model's, up to the most that keeps their first steps calm.
double branch_output(const Stream& stream) {
  const double share = 2 / std::max(static_cast<double>(stream.depth), 2.0);
  const double part = std::pow(share, 0.75);
  const double calm = std::max(lift(stream) * part, calm_output);
  return std::max(std::min(most_lift * part, calm), std::sqrt(share));
}

double final_output(const Stream& stream) {
  return std::max(lift(stream) / std::pow(growth(stream), 4), 1.0);
}

Aim signal_aim(const Stream& stream, Role role) {
  switch (role) {
    case Role::attention:
    case Role::mixer:
    case Role::feed_forward:
      return {lift(stream) / 8, branch_output(stream)};
    case Role::final:
      return {lift(stream) / 16 / growth(stream), final_output(stream)};
    case Role::embedding:
    case Role::transition:
      return {lift(stream) / 8, std::sqrt(lift(stream))};
    case Role::post_norm:  // Gains compound here, so the whole stack shares one.
      return {roomy_level, std::pow(3, 1 / std::max(static_cast<double>(stream.depth), shallow))};
    default:
      return {0.25, 1};
  }
}

// The factor by which a newly initialised linear layer changes a signal's size.
double layer_gain(const Stream& stream) {
  if (stream.embedding_rms >= large_embedding_rms) return 1;
  const double rms = stream.embedding_rms > 0 ? stream.embedding_rms : usual_weight_rms;
  return rms * std::sqrt(static_cast<double>(stream.width));
}

// For a model that cannot be run. A branch has two linear layers in a row, or three if it is gated.
double estimated_rms(const Stream& stream, const Site& site) {
  const double gain = layer_gain(stream);
  const double plain = 0.75 * std::pow(gain, 4);
  if (site.role == Role::post_norm) return std::sqrt(1 + plain);
  const double first = stream.reads_tokens ? first_rms(stream) : usual_signal_rms;
  const double added = stream.reads_tokens ? plain * std::max(gain * gain, 1.0) : plain;
  return std::sqrt(first * first + added * static_cast<double>(site.position));
}

}  // namespace

Choice automatic_choice(const Stream& stream) {
  if (stream.reads_tokens) {
    return {Recipe::llm,
            "the input is a sequence of tokens. The published values can collapse, so the layers "
            "start with a smaller alpha and a larger weight, and the embeddings are scaled up"};
  }
  return {Recipe::vision,
          "the input is not a sequence of tokens. The published values learn slowly, so alpha "
          "follows the size of each layer's input, and the weight starts larger"};
}

Start automatic_start(const Stream& stream, const Site& site) {
  if (site.role == Role::unknown && site.input_rms == 0 && !stream.reads_tokens) {
    return unit_slope(0.25, site);  // It may be a post-norm.
  }
  // Attention needs queries and keys of rms 1 however faint they come, and bounded as they grow.
  if (site.role == Role::query_key && site.input_rms > 0 && !site.weight_is_fixed) {
    return {query_key_level / std::max(site.input_rms, faintest_rms), query_key_weight};
  }
  const double rms =
      site.input_rms > 0 ? std::max(site.input_rms, least_rms) : estimated_rms(stream, site);
  if (site.weight_is_fixed) {
    return {(stream.reads_tokens || carries_stream(site.role) ? 1 : 0.5) / std::max(rms, 1.0), 1};
  }
  if (stream.reads_tokens || stream.follows_norms) {
    // A stream of tokens grows to the same size however small it starts.
    const bool opens = opens_branch(site.role);
    const double expected = std::max(rms, opens || carries_stream(site.role) ? 1 : growth(stream));
    const double output = token_output(stream, site.role);
    // A wide stream starts smaller, so alpha starts larger for the curve to bound it as soon.
    const double smaller = opens ? first_rms(stream) : std::sqrt(first_rms(stream));
    const double level = std::min(token_level(stream, opens) / smaller, bounding_level);
    return {level / expected, output * (expected / rms / level)};
  }
  const Aim aim = signal_aim(stream, site.role);
  return {aim.level / rms, aim.output / aim.level};
}

double automatic_scale(const Stream& stream) {
  const double rms = stream.embedding_rms > 0 ? stream.embedding_rms : usual_weight_rms;
  if (!stream.reads_tokens || rms >= large_embedding_rms) return 1;
  return std::clamp(first_rms(stream) / rms, 1.0, 1e4);
}

// Adam moves each value by about its rate, which could turn a small alpha round. All of a stream's
// alphas move together, so a deep one can be switched off in its first steps and never recover.
double automatic_alpha_step(const Stream& stream, Role role) {
  constexpr double held = 1e-4, slow = 0.005, most = 0.1;
  // With zeroed branches, alpha would shrink until the curve is straight and bounds nothing.
  if (stream.zeroed_branches) return slow;
  const double step = std::max(most / (growth(stream) * growth(stream)), slow);
  if (!stream.reads_tokens || !(opens_branch(role) || role == Role::final)) return step;
  // A shallow language model survives a high rate by shrinking its alphas. A deep one's curves
  // bound it, and it would shrink the alpha of each branch that is of no use yet, for good.
  const double bounded = (token_level(stream, true) - roomy_level) / (bounding_level - roomy_level);
  return most * std::pow(held / most, bounded);
}

}  // namespace dyt::detail
