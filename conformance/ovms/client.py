"""Run in ovmsclient's environment: TRANSPORT ADDRESS METHOD ARGUMENTS. Prints the result."""

import json
import sys

import numpy as np
import ovmsclient

transport, address, method, given = sys.argv[1:]
client, arguments = getattr(ovmsclient, f"make_{transport}_client")(address), json.loads(given)
if "inputs" in arguments:
    arguments["inputs"] = {name: np.float32(x) for name, x in arguments["inputs"].items()}
try:
    result = getattr(client, method)(**arguments, timeout=120)
except ovmsclient.ModelServerError as error:
    result = f"{type(error).__name__}: {error}"
print(json.dumps(result, default=np.ndarray.tolist))
