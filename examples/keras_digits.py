"""Learns handwritten digits with Keras's `fit`: `horovodrun -np 2 python keras_digits.py`."""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import horovod.keras as hvd

hvd.init()
keras.utils.set_random_seed(hvd.rank())
images, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(images / 16, labels, test_size=357, random_state=0)
# Every rank must take the same number of steps.
share = slice(hvd.rank(), len(x) // hvd.size() * hvd.size(), hvd.size())

model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(0.01))
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [
    hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
    hvd.callbacks.MetricAverageCallback(),
    hvd.callbacks.LearningRateWarmupCallback(initial_lr=0.01, warmup_epochs=1),
]
model.fit(x[share], y[share], epochs=10, callbacks=callbacks, verbose=2 if hvd.rank() == 0 else 0)
print(f"test accuracy {model.evaluate(test_x, test_y, verbose=0)[1]:.1%}")
