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

}  // namespace

extern "C" bool ParseDropnetTags(std::vector<NvDsInferLayerInfo> const &layers,
                                 NvDsInferNetworkInfo const &, float /* one threshold for all */,
                                 std::vector<NvDsInferAttribute> &tags, std::string &text) {
    const unsigned count = std::size(kAttributes);
    if (layers.size() != 1 || layers[0].dataType != FLOAT ||
        layers[0].inferDims.numElements != count) {
        return false;  // This is another model's engine.
    }
    const float *scores = static_cast<const float *>(layers[0].buffer);

    std::vector<bool> tagged(count);
    for (unsigned i = 0; i < count; ++i) {
        const bool unknown = kAttributes[i].may_be_unknown && scores[i] == 0;
        tagged[i] = !unknown && rounded(scores[i]) >= kAttributes[i].threshold;
    }
    if (rounded(*std::max_element(scores, scores + count)) < kCropFloor) return true;
    if (kCropOutput >= 0 && !tagged[kCropOutput]) return true;
    for (const auto &group : kGroups) {
        unsigned best = count;
        for (unsigned i : group) {
            if (tagged[i] && (best == count || rounded(scores[i]) > rounded(scores[best]))) best = i;
        }
        for (unsigned i : group) tagged[i] = i == best;
    }

    for (unsigned i = 0; i < count; ++i) {
        if (!tagged[i] || !kAttributes[i].shown) continue;
        NvDsInferAttribute tag{};
        tag.attributeIndex = i;
        tag.attributeValue = 1;
        tag.attributeConfidence = scores[i];
        tag.attributeLabel = strdup(kAttributes[i].name);  // nvinfer frees it.
        tags.push_back(tag);
        text.append(text.empty() ? "" : " ").append(kAttributes[i].name);
    }
    return true;
}
