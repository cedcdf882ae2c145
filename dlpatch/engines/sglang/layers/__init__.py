"""SGLang's layers on the op contracts."""
