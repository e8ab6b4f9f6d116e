import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def pixels(image):
    middle = ImageOps.fit(image, (256, 256), Image.Resampling.BICUBIC).crop((16, 16, 240, 240))
    return ((torch.from_numpy(np.array(middle)) / 255 - MEAN) / DEVIATION).permute(2, 0, 1)


class PythonPredictor:
    def __init__(self, config):
        self.model = AutoModelForImageClassification.from_pretrained(config["model"]).eval()

    # Each is upright and in RGB, however it was sent. Requests that come together share a call.
    def predict_batch(self, payloads: list[Image.Image]):
        with torch.inference_mode():
            logits = self.model(torch.stack([pixels(image) for image in payloads])).logits
        best, names = logits.softmax(dim=1).max(dim=1), self.model.config.id2label
        return [
            {"label": names[index], "probability": round(probability, 3)}
            for probability, index in zip(best.values.tolist(), best.indices.tolist(), strict=True)
        ]
