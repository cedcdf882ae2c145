"""Mistakes that a caller of the fused attention op could make, and what the simulator says of each."""

from itertools import accumulate, pairwise


def swap_head_counts(arguments):
    arguments["num_heads"], arguments["num_key_value_heads"] = (
        arguments["num_key_value_heads"],
        arguments["num_heads"],
    )


def lengths_not_cumulative(arguments):
    arguments["actual_seq_lengths"] = [
        end - start for start, end in pairwise([0, *arguments["actual_seq_lengths"]])
    ]


def invert_mask(arguments):
    if arguments["atten_mask"] is not None:
        arguments["atten_mask"] = ~arguments["atten_mask"]


def block_table_on_host(arguments):
    if arguments["block_table"] is not None:
        arguments["block_table"] = arguments["block_table"].cpu()


def paged_lengths_cumulative(arguments):
    if arguments["block_table"] is not None:
        arguments["actual_seq_lengths_kv"] = list(accumulate(arguments["actual_seq_lengths_kv"]))


def forget_scale(arguments):
    del arguments["scale"]


def align_mask_top_left(arguments):
    arguments["sparse_mode"] = min(arguments["sparse_mode"], 2)


REFUSED = {
    swap_head_counts: "query must have num_heads heads",
    lengths_not_cumulative: "actual_seq_lengths must be cumulative",
    invert_mask: "atten_mask must be 1 exactly above the diagonal",
    block_table_on_host: "block_table on cpu",
}
#: A device would take these, so only the comparison with the reference can catch them.
WRONG = dict.fromkeys([paged_lengths_cumulative, forget_scale, align_mask_top_left], "): error ")


def seeded(fault, op):
    def faulty(*tensors, **arguments):
        fault(arguments)
        return op(*tensors, **arguments)

    return faulty
