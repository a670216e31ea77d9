// Turns a dropnet model's scores into tags for nvinfer, by the rule of `dropnet tag`.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <string>
#include <vector>

#include "nvdsinfer.h"

namespace {

struct Attribute {
    const char *name;
    double threshold;
    bool shown;
    bool may_be_unknown;
};

#include "attributes.h"

double rounded(float score) { return std::nearbyint(score * kScoreSteps) / kScoreSteps; }

NvDsInferAttribute label(unsigned index, bool is_tag, float score, const std::string &name) {
    NvDsInferAttribute made{};
    made.attributeIndex = index;
    made.attributeValue = is_tag;
    made.attributeConfidence = score;
    made.attributeLabel = strdup(name.c_str());  // nvinfer frees it.
    return made;
}

void add_words(std::string &text, const std::string &words) {
    text.append(text.empty() ? "" : " ").append(words);
}

}  // namespace

extern "C" bool ParseDropnetTags(std::vector<NvDsInferLayerInfo> const &layers,
                                 NvDsInferNetworkInfo const &, float /* one threshold for all */,
                                 std::vector<NvDsInferAttribute> &labels, std::string &text) {
    const unsigned count = std::size(kAttributes);
    if (layers.size() != 1 || layers[0].dataType != FLOAT ||
        layers[0].inferDims.numElements != count) {
        return false;  // This is another model's engine.
    }
    const float *scores = static_cast<const float *>(layers[0].buffer);

    std::vector<bool> tagged(count);
    for (unsigned i = 0; i < count; ++i) tagged[i] = rounded(scores[i]) >= kAttributes[i].threshold;
    if (rounded(*std::max_element(scores, scores + count)) < kCropFloor) return true;
    if (kCropOutput >= 0 && !tagged[kCropOutput]) return true;
    for (const auto &group : kGroups) {
        unsigned best = count;
        for (unsigned i : group) {
            if (tagged[i] && (best == count || rounded(scores[i]) > rounded(scores[best]))) best = i;
        }
        for (unsigned i : group) tagged[i] = i == best;
    }

    unsigned unknown = 0;
    for (unsigned i = 0; i < count; ++i) {
        const Attribute &attribute = kAttributes[i];
        if (attribute.may_be_unknown && scores[i] == 0) {
            if (kUnknownPrefix.empty()) continue;
            labels.push_back(label(i, false, 0, kUnknownPrefix + attribute.name));
            ++unknown;
        } else if (tagged[i] && attribute.shown) {
            labels.push_back(label(i, true, scores[i], attribute.name));
            add_words(text, attribute.name);
        }
    }
    // nvinfer drops all labels of a box that has no text.
    if (unknown) add_words(text, "(" + std::to_string(unknown) + " unknown)");
    return true;
}
