"""The workers of `test_variables`."""

import tensorflow as tf

import horovod.tensorflow as hvd
from elastic.worker import WORKER, dies_at, keep_newcomers_away
from faults.rank import say


def _train(state, step):
    @hvd.elastic.run
    def train(state):
        while state.step < 6:
            dies_at(3, 0)(state)
            step()
            state.step += 1
            if state.step % 2 == 0:
                state.commit()

    train(state)


def in_a_function():
    keep_newcomers_away(2)
    hvd.init()
    weight = tf.Variable(float(WORKER))
    step = tf.function(lambda: weight.assign_add(hvd.allreduce(1.0, op=hvd.Sum)))
    _train(hvd.elastic.TensorFlowState([weight], step=0), step)
    say("weight", weight.numpy())


def in_a_v1_graph():
    keep_newcomers_away(2)
    hvd.init()
    tf.compat.v1.disable_eager_execution()
    weight = tf.compat.v1.Variable(float(WORKER))
    update = weight.assign_add(hvd.allreduce(1.0, op=hvd.Sum))
    session = tf.compat.v1.Session()
    session.run(weight.initializer)
    _train(hvd.elastic.TensorFlowState(session=session, step=0), lambda: session.run(update))
    say("weight", session.run(weight))
