"""The trees of drafts in plain torch, against loops over their nodes."""

import pytest
import torch

from dlpatch.engines.sglang.speculation import slots, trees


def drafted(topk, steps, nodes, generator):
    """Returns what a drafter leaves for one request, and the parent of each kept node."""
    parent_list, above, scores = [-1], [-1] * topk, torch.rand(topk, generator=generator).tolist()
    newest = range(topk)
    for _ in range(steps - 1):
        expanded = sorted(newest, key=lambda each: -scores[each])[:topk]
        parent_list += expanded
        newest = range(len(scores), len(scores) + topk * topk)
        for parent in expanded:
            above += [parent] * topk
            scores += (torch.rand(topk, generator=generator) * scores[parent]).tolist()
    kept = sorted(sorted(range(len(scores)), key=lambda each: -scores[each])[: nodes - 1])
    return parent_list if steps > 1 else [], kept, [None, *([-1, *kept].index(above[each]) for each in kept)]


def way_to(node, parents):
    return [] if node is None else [*way_to(parents[node], parents), node]


@pytest.mark.parametrize(("topk", "steps", "nodes"), [(1, 1, 2), (1, 3, 4), (3, 1, 4), (4, 5, 8), (8, 5, 64)])
def test_a_tree_its_links_its_mask_and_its_longest_path(topk, steps, nodes):
    generator = torch.Generator().manual_seed(0)
    parent_lists, kept, all_parents = zip(
        *(drafted(topk, steps, nodes, generator) for _ in range(5)), strict=True
    )
    mask, positions = (
        torch.ones(5 * nodes * nodes, dtype=torch.bool),
        torch.empty(5 * nodes, dtype=torch.long),
    )
    links, lengths = torch.full((3, 5, nodes), -1), torch.arange(5) * 7 + 1
    given = torch.tensor(parent_lists, dtype=torch.long), torch.tensor(kept), lengths
    trees.build_tree(*given, mask, positions, *links, topk, steps, nodes, 1)
    ancestors, is_right = mask.view(5, nodes, nodes), torch.rand(5, nodes, generator=generator) < 0.7
    hidden = trees.tree_mask(ancestors).view(5, nodes, nodes)
    paths, counts = trees.longest_path(ancestors, is_right, steps + 1)
    assert links[0].flatten().tolist() == list(range(5 * nodes))
    for row, parents in enumerate(all_parents):
        ways = [way_to(node, parents) for node in range(nodes)]
        for node, way in enumerate(ways):
            assert hidden[row, node].tolist() == [0 <= node - back not in way for back in range(nodes)]
            assert positions[row * nodes + node] == lengths[row] + len(way) - 1
            for link, parent in zip(links[1:, row, node], (node, parents[node]), strict=True):
                assert link == next((n for n in range(node + 1, nodes) if parents[n] == parent), -1)
        right = [way for way in ways if is_right[row, way[1:]].all()]
        assert counts[row] == max(map(len, right))
        assert paths[row, : counts[row]].tolist() in right and (paths[row, counts[row] :] == -1).all()


def test_new_slots_enter_each_row_between_its_offsets():
    table = torch.zeros(4, 6, dtype=torch.int32)
    starts, stops = torch.tensor([[1, 4, 2], [3, 4, 5]], dtype=torch.int32)
    slots.note_slots(torch.tensor([3, 0, 1]), table, starts, stops, torch.arange(10, 15), 3)
    assert table.tolist() == [[0] * 6, [0, 0, 12, 13, 14, 0], [0] * 6, [0, 10, 11, 0, 0, 0]]


def test_positions_go_on_from_each_prefix():
    places, starts = slots.positions(*torch.tensor([[5, 0, 9], [2, 3, 1]], dtype=torch.int32), 6)
    assert (places.tolist(), starts.tolist()) == ([5, 6, 0, 1, 2, 9], [0, 2, 5])
