"""Reads an ONNX file without the onnx package, which is large and takes half a second to import.

ONNX files are protobuf messages. The few fields that we edit are declared to protobuf, which keeps
all the others as they are.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

# The numbers are those of onnx.proto.
_SCHEMA = """
name: "onnx_outline.proto"
message_type { name: "Dim" field { name: "dim_param" number: 2 type: TYPE_STRING } }
message_type {
  name: "Shape" field { name: "dim" number: 1 type_name: ".Dim" label: LABEL_REPEATED }
}
message_type { name: "Tensor" field { name: "shape" number: 2 type_name: ".Shape" } }
message_type { name: "Type" field { name: "tensor_type" number: 1 type_name: ".Tensor" } }
message_type {
  name: "Value"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "type" number: 2 type_name: ".Type" }
}
message_type {
  name: "Node"
  field { name: "input" number: 1 type: TYPE_STRING label: LABEL_REPEATED }
  field { name: "output" number: 2 type: TYPE_STRING label: LABEL_REPEATED }
  field { name: "op_type" number: 4 type: TYPE_STRING }
}
message_type {
  name: "Initializer"
  field { name: "dims" number: 1 type: TYPE_INT64 label: LABEL_REPEATED }
  field { name: "data_type" number: 2 type: TYPE_INT32 }
  field { name: "raw_data" number: 9 type: TYPE_BYTES }
}
message_type {
  name: "Graph"
  field { name: "initializer" number: 5 type_name: ".Initializer" label: LABEL_REPEATED }
  field { name: "node" number: 1 type_name: ".Node" label: LABEL_REPEATED }
  field { name: "input" number: 11 type_name: ".Value" label: LABEL_REPEATED }
  field { name: "output" number: 12 type_name: ".Value" label: LABEL_REPEATED }
  field { name: "value_info" number: 13 type_name: ".Value" label: LABEL_REPEATED }
}
message_type { name: "Model" field { name: "graph" number: 7 type_name: ".Graph" } }
"""


def outline(graph: bytes) -> Any:
    """A `ModelProto` in which only the schema's fields can be read and changed."""
    return _model_type().FromString(graph)


@cache
def _model_type() -> Any:
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
