"""SGLang's spelling of what `suite/features/training` asks."""

from tests.engines.guarantees.fuzzing.client import ADMIN_KEY
from tests.engines.suite.features.training import halves_of, trainer


def arguments(level):
    return {"enable_memory_saver": True, "enable_weights_cpu_backup": level == 1}


def sleep(engine, level):
    engine.release_memory_occupation()


def wake(engine, tags):
    engine.resume_memory_occupation(tags)


def update(engine, folder):
    replies = [engine.begin_weight_update()]
    replies += [engine.update_weights_from_tensor(half) for half in halves_of(folder)]
    replies.append(engine.end_weight_update())
    assert all(succeeded for succeeded, *_ in replies), replies


def call(engine, name, *args):
    return getattr(engine, name)(*args)


class Served:
    flags = ("--enable-memory-saver", "--admin-api-key", ADMIN_KEY)

    def __init__(self, server):
        self.server = server

    def sleep(self):
        trainer.post(self.server, "/release_memory_occupation")

    def wake(self, tag):
        trainer.post(self.server, "/resume_memory_occupation", {"tags": [tag]})

    def update(self, buckets):
        def send(bucket):
            copies = [trainer.serialised(bucket) for _ in range(self.server.options.ranks)]
            trainer.post(self.server, "/update_weights_from_tensor", {"serialized_named_tensors": copies})

        self.broadcast(send, buckets)

    def broadcast(self, send, buckets):
        trainer.post(self.server, "/begin_weight_update")
        for bucket in buckets:
            send(bucket)
        trainer.post(self.server, "/end_weight_update")
