"""The patches by which no option is dropped without a word."""

SCENARIOS = {
    "check_converted_config": ("options.classes.turbominds_config_is_checked", "DID NOT RAISE"),
    "check_server_flags": ("options.classes.turbominds_flags_are_checked", "DID NOT RAISE"),
}
