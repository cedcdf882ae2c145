"""Scales a recipe down to this machine, says which recipes are alike, and lays out the servers of one."""

import itertools
import json
import re
from dataclasses import replace

from tests.engines.vendors.ascend.recipes import drafters
from tests.engines.vendors.ascend.recipes.checkpoints import LONGEST_CONTEXT, checkpoints, text_of
from tests.engines.vendors.ascend.recipes.naming import model_of

TP, DP, PP = (f"--{kind}-parallel-size" for kind in ("tensor", "data", "pipeline"))
DCP, LOCAL = "--decode-context-parallel-size", "--data-parallel-size-local"
RANK, START = "--data-parallel-rank", "--data-parallel-start-rank"
TRANSFER, SPECULATION = "--kv-transfer-config", "--speculative-config"
PRODUCER, CONSUMER = "kv_producer", "kv_consumer"
MOST_RANKS = 4
_LOOPBACK = "127.0.0.1"
# The network namespace is the measure's own. Ranks take the ports that follow each of these.
_PORTS = itertools.cycle(range(20000, 30000, 16))
_ENGINES_VARIABLE = re.compile(r"(VLLM|HCCL|ASCEND|ACL|PYTORCH_NPU|DYNAMIC_EPLB|CPU_AFFINITY)\w*")
_HOSTS_VARIABLE = re.compile(r".*(_IP|_IFNAME|_DEVICES|_DIR|_MODELSCOPE|_MULTIPROC_METHOD)")
# Recipes that differ in the value of one of these run other code.
_DECISIVE = ("--dtype", "--load-format", "--runner", DCP, PP)
_USUAL = ("", "1", "bfloat16")


def _without_its_place(recipe):
    """Returns the command without what differs from one node of a deployment to the next."""
    places = ("--host", "--port", "--data-parallel-address", "--data-parallel-rpc-port", RANK, START)
    recipe = recipe.changed_if_given(dict.fromkeys(places, "")).changed({"--headless": None})
    transfer = recipe.settings(TRANSFER)
    transfer |= dict.fromkeys(transfer.keys() & {"kv_port", "engine_id"}, "0")
    return recipe.changed({TRANSFER: transfer} if transfer else {})


def distinct(recipes):
    """Returns the first of each set of commands that differ only in their place, spacing and order."""
    found = {}
    for recipe in recipes:
        flags = _without_its_place(recipe).flags
        plain = {flag: re.sub(r"\s", "", "".join(words)) for flag, words in flags.items()}
        found.setdefault((recipe.model, *sorted(plain.items())), recipe)
    return list(found.values())


def scaled(recipe):
    """Returns the command with at most four ranks, a context that they hold, and this machine's addresses."""
    # A size that a launcher would fill in counts as two.
    tp, pp, dp = (min(recipe.count(flag, 2 if flag in recipe.flags else 1), 2) for flag in (TP, PP, DP))
    dp = min(dp, MOST_RANKS // (tp * pp))
    is_apart = recipe.count(LOCAL, 0) < recipe.count(DP)
    sizes = {TP: tp, PP: pp, DP: dp, DCP: min(recipe.count(DCP), tp), LOCAL: 1 if is_apart else dp}
    sizes["--api-server-count"] = min(recipe.count("--api-server-count"), 2)
    sizes["--max-model-len"] = min(recipe.count("--max-model-len", LONGEST_CONTEXT), LONGEST_CONTEXT)
    places = {"--data-parallel-address": _LOOPBACK, "--data-parallel-rpc-port": 0, RANK: 0, START: 0}
    places |= {"--tokenizer": None, "--chat-template": None, "--allowed-local-media-path": "/"}
    variables = {
        name: value
        for name, value in recipe.environment.items()
        if _ENGINES_VARIABLE.fullmatch(name) and not _HOSTS_VARIABLE.fullmatch(name) and "$" not in value
    }
    # A headless command is the second half of a deployment. `servers` makes both halves.
    recipe = recipe.changed_if_given(sizes | places | ({START: None} if "--headless" in recipe.flags else {}))
    return replace(
        recipe.changed({"--host": _LOOPBACK, "--port": 0, "--headless": None}), environment=variables
    )


def group_of(recipe) -> str:
    """Describes a scaled recipe. Recipes with the same description are alike."""
    transfer, extra = recipe.settings(TRANSFER), recipe.settings("--additional-config")
    parts = [
        model_of(recipe).kind,
        *(f"{flag[2:]} {value}" for flag in _DECISIVE if (value := recipe.text(flag)) not in _USUAL),
        "ray" * ("ray" in recipe.words),
        "reranker" * ("classifier_from_token" in recipe.settings("--hf-overrides")),
        _drafter(recipe),
        " ".join(filter(None, [transfer.get("kv_connector"), transfer.get("kv_role")])),
        "int8 sparse caches" * any(extra.get(f"enable_sparse_{cache}_c8") for cache in ("li", "sfa")),
    ]
    return ", ".join(filter(None, parts))


def demands(recipe):
    """Ranks the recipes of a group by how much they run. The highest stands for the group."""
    return (
        recipe.count(TP) * recipe.count(DP),
        "--enable-expert-parallel" in recipe.flags,
        "--enforce-eager" not in recipe.flags,
        "--hf-overrides" in recipe.flags,
        _is_apart(recipe),
        model_of(recipe).is_rotated,
        len(recipe.flags),
    )


def _drafter(recipe):
    """vLLM takes each family's name for MTP as `mtp`."""
    method = recipe.settings(SPECULATION).get("method", recipe.text(f"{SPECULATION}.method"))
    return "mtp" if "mtp" in method else method


def with_tiny_checkpoints(recipe):
    """Returns the recipe on its tiny checkpoint and drafter, and the twin that transformers runs."""
    speculation, method = recipe.settings(SPECULATION), _drafter(recipe)
    overrides = json.dumps(recipe.settings("--hf-overrides"))
    served, twin = checkpoints(model_of(recipe), method == "mtp", overrides)
    if drafter := drafters.separate(method, text_of(twin.config)["hidden_size"]):
        recipe = recipe.changed({SPECULATION: speculation | {"model": drafter}})
    # The simulator's memory is the host's, so the cache cannot fill a card.
    return replace(recipe.changed({"--kv-cache-memory-bytes": "256M"}), model=served), twin


def servers(recipe):
    """Returns the commands that together run the recipe's ranks. One that takes requests comes first."""
    count = recipe.count(DP) if _is_apart(recipe) else 1
    recipe = recipe.changed_if_given({"--data-parallel-rpc-port": next(_PORTS)})
    if transfer := recipe.settings(TRANSFER):
        transfer |= {"kv_port": str(next(_PORTS))} if "kv_port" in transfer else {}
        transfer |= {"engine_id": str(next(_PORTS))} if "engine_id" in transfer else {}
        recipe = recipe.changed({TRANSFER: transfer})
    commands = [recipe.changed({"--port": next(_PORTS)}) for _ in range(count)]
    if count > 1 and RANK in recipe.flags:
        commands[1] = commands[1].changed({RANK: 1})
    elif count > 1:
        commands[1] = commands[1].changed({START: 1, "--headless": (), "--api-server-count": None})
    return commands


def partner(recipe):
    """Returns a node of one rank in the other role, or None if the recipe serves whole requests."""
    transfer = recipe.settings(TRANSFER)
    if transfer.get("kv_role") not in (PRODUCER, CONSUMER):
        return None
    role = CONSUMER if transfer["kv_role"] == PRODUCER else PRODUCER
    ranks = [flag for flag in recipe.flags if "-parallel" in flag or flag == "--api-server-count"]
    return recipe.changed(
        dict.fromkeys(ranks) | {TRANSFER: transfer | {"kv_role": role}, "--enforce-eager": ()}
    )


def _is_apart(recipe):
    return recipe.count(DP) > 1 and (RANK in recipe.flags or recipe.count(LOCAL, 2) < recipe.count(DP))
