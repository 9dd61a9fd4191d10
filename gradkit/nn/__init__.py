"""Layers, losses and recurrent cells, as functions of plain dictionaries of arrays."""

from gradkit.nn._activations import relu, sigmoid, softmax
from gradkit.nn._cells import gru, gru_init, lstm, lstm_init, rnn, rnn_init
from gradkit.nn._layers import affine, affine_init, dropout, embedding, embedding_init
from gradkit.nn._losses import cross_entropy, log_loss

__all__ = [
    "affine",
    "affine_init",
    "cross_entropy",
    "dropout",
    "embedding",
    "embedding_init",
    "gru",
    "gru_init",
    "log_loss",
    "lstm",
    "lstm_init",
    "relu",
    "rnn",
    "rnn_init",
    "sigmoid",
    "softmax",
]
