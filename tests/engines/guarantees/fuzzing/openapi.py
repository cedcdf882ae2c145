"""Reads a server's OpenAPI document."""

DEEPEST = 4  # some schemas contain themselves, and each level multiplies the values


def request_fields(document, path, inner=()) -> dict[str, dict]:
    """Returns the schema of each field of a POST's body. The objects in `inner` give dotted names."""
    body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    fields = properties(resolved(body, document))
    for outer in inner:
        fields |= {f"{outer}.{name}": schema for name, schema in properties(fields.pop(outer)).items()}
    return fields


def changing_routes(document) -> set[str]:
    return {path for path, methods in document["paths"].items() if methods.keys() - {"get", "head"}}


def alternatives(schema) -> list[dict]:
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    return [leaf for option in options for leaf in alternatives(option)] if options else [schema]


def properties(schema) -> dict[str, dict]:
    return {
        name: one for option in alternatives(schema) for name, one in option.get("properties", {}).items()
    }


def resolved(node, document, depth=0):
    """Returns the schema with each reference replaced by what it names."""
    if isinstance(node, list):
        return [resolved(item, document, depth) for item in node]
    if not isinstance(node, dict):
        return node
    if isinstance(node.get("$ref"), str):
        named = document["components"]["schemas"][node["$ref"].rpartition("/")[2]] if depth < DEEPEST else {}
        rest = {key: value for key, value in node.items() if key != "$ref"}
        return resolved(named | rest, document, depth + 1)
    return {key: resolved(value, document, depth) for key, value in node.items()}
