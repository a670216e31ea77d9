// A stand-in for nvinfer: host LIBRARY FUNCTION ATTRIBUTES < rows of float32 scores
// It prints each label as INDEX=LABEL, or as INDEX?LABEL where its value is 0.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include <nvdsinfer.h>

using Parse = bool (*)(std::vector<NvDsInferLayerInfo> const &, NvDsInferNetworkInfo const &, float,
                       std::vector<NvDsInferAttribute> &, std::string &);

int main(int, char **arguments) {
    auto parse = reinterpret_cast<Parse>(dlsym(dlopen(arguments[1], RTLD_NOW), arguments[2]));
    std::vector<float> scores(std::atoi(arguments[3]));
    NvDsInferLayerInfo layer{};
    layer.inferDims.numElements = scores.size();
    layer.buffer = scores.data();
    while (std::fread(scores.data(), sizeof(float), scores.size(), stdin) == scores.size()) {
        std::vector<NvDsInferAttribute> tags;
        std::string text;
        if (!parse({layer}, {}, 0, tags, text)) return 1;
        if (text.empty() != tags.empty()) return 2;  // nvinfer drops tags that have no text.
        for (auto &tag : tags) {
            std::printf("%u%c%s\t", tag.attributeIndex, tag.attributeValue ? '=' : '?',
                        tag.attributeLabel);
            std::free(tag.attributeLabel);
        }
        std::puts("");
    }
}
