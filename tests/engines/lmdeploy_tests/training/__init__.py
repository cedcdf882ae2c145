"""lmdeploy's spelling of what `suite/features/training` asks."""

import asyncio

from tests.engines.lmdeploy_tests.driver import async_engine_of, engine_of
from tests.engines.suite.features.training import halves_of, trainer


def arguments(level):
    return {}


def sleep(pipeline, level):
    falling_asleep = async_engine_of(pipeline).sleep(level)
    asyncio.run_coroutine_threadsafe(falling_asleep, pipeline.internal_thread.loop).result()


def wake(pipeline, tags):
    async_engine_of(pipeline).wakeup(tags)


def send(pipeline, tensors, finished, flattened=False):
    from lmdeploy.serve.openai.protocol import UpdateParamsRequest
    from lmdeploy.utils import FlattenedTensorBucket, serialize_state_dict

    def serialised():
        if not flattened:
            return serialize_state_dict(dict(tensors))
        bucket = FlattenedTensorBucket(named_tensors=tensors)
        return serialize_state_dict(
            {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
        )

    engine = engine_of(pipeline)
    copies = [serialised() for _ in range(engine.engine_config.tp)]
    kind = "flattened_bucket" if flattened else None
    engine.update_params(
        UpdateParamsRequest(serialized_named_tensors=copies, finished=finished, load_format=kind)
    )


def update(pipeline, folder, flattened=False):
    for half, finished in zip(halves_of(folder), (False, True), strict=True):
        send(pipeline, half, finished, flattened)


class Served:
    flags = ()

    def __init__(self, server):
        self.server = server

    def sleep(self):
        trainer.post(self.server, "/sleep?level=2")

    def wake(self, tag):
        trainer.post(self.server, f"/wakeup?tags={tag}")

    def update(self, buckets):
        from torch.multiprocessing.reductions import reduce_tensor

        def send(bucket, finished):
            ranks = range(self.server.options.ranks)
            copies = [trainer.serialised([(name, reduce_tensor(x)) for name, x in bucket]) for _ in ranks]
            body = {"serialized_named_tensors": copies, "finished": finished}
            trainer.post(self.server, "/update_weights", body)

        self.broadcast(send, buckets)

    def broadcast(self, send, buckets):
        for bucket in buckets:
            send(bucket, finished=bucket is buckets[-1])
