"""Stands in for live traffic: sends each of the 150 flowers once.

python send.py [URL]
"""

import sys

import requests
from sklearn.datasets import load_iris


def send(url="http://127.0.0.1:8888/predict"):
    iris, right = load_iris(), 0
    for row, species in zip(iris.data, iris.target_names[iris.target], strict=True):
        reply = requests.post(url, json=row.tolist(), timeout=10)
        right += reply.json()["species"] == species
    return f"{right} of 150 right, from version {reply.headers['X-Model-Version']}"


if __name__ == "__main__":
    print(send(*sys.argv[1:]))
