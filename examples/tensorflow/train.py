"""Learns Fahrenheit from Celsius, and writes a SavedModel to models/1."""

from pathlib import Path

import tensorflow as tf


class Line(tf.Module):
    def __init__(self):
        self.slope, self.offset = tf.Variable(0.0), tf.Variable(0.0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float32, name="celsius")])
    def __call__(self, celsius):
        return {"fahrenheit": self.slope * celsius + self.offset}


model, celsius = Line(), tf.linspace(-1.0, 1.0, 21)
for _ in range(100):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(celsius)["fahrenheit"] - (1.8 * celsius + 32)) ** 2)
    for variable, slope in zip(model.variables, tape.gradient(loss, model.variables), strict=True):
        variable.assign_sub(0.4 * slope)
tf.saved_model.save(model, str(Path(__file__).with_name("models") / "1"), model.__call__)
