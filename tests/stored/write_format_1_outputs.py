"""Write format-1-outputs.pickle with the release 0.2.0, in the way of write_format_1.py.

It holds the kinds of output that `function` can have, each in a pickle of its own.
"""

import pickle
import sys
from collections import OrderedDict
from pathlib import Path
from urllib.parse import DefragResult  # a named tuple that any process can import

import numpy as np

import xentops as xo

assert xo.__version__ == "0.2.0"
w, value = xo.placeholder("w", ("n", "n")), np.array([[2.0, 1.0], [0.5, 3.0]])
state = xo.lazy(np.zeros(2))
outputs = [
    {"sum": w.sum(), "more": [w + 1, (w * 2,), OrderedDict(a=-w)]},
    DefragResult(w, w.T),
    np.linalg.slogdet(w),
    [w.sum(), 2, 0.5, 1j, np.float32(3), np.array(4), np.arange(3), w.shape[0] // 2],
    [w, None, "text", True, np.dtype(int), np.exp],
]
calls = [(xo.function([], state + 1, updates={state: state + 1}), ())]
calls += [(xo.function([w], tree), (value,)) for tree in outputs]
calls += [(xo.function([w], outputs[0], updates={state: w[0], xo.lazy(np.zeros(())): 1}), (value,))]
results = [pickle.loads(pickle.dumps(f))(*given) for f, given in calls]
nested = [pickle.dumps([(*call, result)], 4) for call, result in zip(calls, results, strict=True)]
Path(sys.argv[1]).write_bytes(pickle.dumps([(data, (), None) for data in nested], 4))
