// A stand-in for DeepStream's header, with only the fields that our parser uses.
enum NvDsInferDataType { FLOAT };
struct NvDsInferNetworkInfo {};
struct NvDsInferLayerInfo {
    NvDsInferDataType dataType;
    struct { unsigned numElements; } inferDims;
    void *buffer;
};
struct NvDsInferAttribute {
    unsigned attributeIndex, attributeValue;
    float attributeConfidence;
    char *attributeLabel;
};
