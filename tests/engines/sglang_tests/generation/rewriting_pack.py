"""A pack whose scheduler rewrites the table of requests right after a launch, and is faster than the step."""

import dlpatch

pack = dlpatch.Pack("rewriting", engine="sglang")


@pack.wrap("sglang.srt.managers.scheduler:Scheduler.run_batch", reason="A freed row gets its next owner.")
def rewrite_table(original, self, *args, **kwargs):
    result, table = original(self, *args, **kwargs), self.req_to_token_pool.req_to_token
    saved = table.clone()
    table.zero_()
    self.device_module.current_stream().synchronize()
    table.copy_(saved)
    return result
