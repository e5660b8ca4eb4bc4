"""Small calls that the tests of several subjects make."""

from functools import partial

import numpy as np
from harness import F32, normal

import jaxnorm

X = normal((2, 3, 4))
# Each takes a rate and a key.
DROPPING = {
    "dropout": partial(jaxnorm.dropout, X),
    "dropout_add": partial(jaxnorm.dropout_add, X, X),
    "bias_act_dropout": partial(jaxnorm.bias_act_dropout, X),
    "dropout_mask": partial(jaxnorm.dropout_mask, X.shape),
    "add_layer_norm": partial(jaxnorm.add_layer_norm, X, X),
    "add_rms_norm": partial(jaxnorm.add_rms_norm, X, X),
}

DELICATE_X = np.concatenate([normal((2, 4)), np.zeros((1, 4), F32)])
KEPT = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 1, 1]], bool)
KEY = np.uint32([1, 2])
# Each has finite results, but a row or an entry that needs special care.
DELICATE = {
    "layer_norm": partial(jaxnorm.layer_norm, activation="gelu"),
    "batch_norm": lambda x, **k: jaxnorm.batch_norm(x.T, **k),
    "std": partial(jaxnorm.std, axis=1, ddof=1),
    "dropout": partial(jaxnorm.dropout, rate=1.0, key=KEY),
    "softmax": partial(jaxnorm.softmax, where=KEPT),
    "capped_softmax": partial(jaxnorm.softmax, causal=True, soft_cap=5.0),
    "cross_entropy": partial(jaxnorm.cross_entropy, labels=np.array([1, -1, 0]), ignore_index=-1),
}
