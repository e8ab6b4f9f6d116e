"""Takes whole messages."""

from google.protobuf.struct_pb2 import ListValue
from seldon_core.proto import prediction_pb2


class Raw:
    def predict_raw(self, message):
        if isinstance(message, dict):
            return {"jsonData": message, "status": {"code": 202}}
        values = ListValue()
        values.append(message.WhichOneof("data_oneof"))
        return prediction_pb2.SeldonMessage(data=prediction_pb2.DefaultData(ndarray=values))

    def send_feedback_raw(self, feedback):
        return feedback.truth

    def transform_input_raw(self, message):
        return message
